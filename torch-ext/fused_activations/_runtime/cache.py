"""A dictionary of bounded size, for what is worked out once and looked up on every call."""

from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Look up with `cache.get(key) or cache.put(key, value)`.

    Each purpose has a cache of its own, so that one which fills up evicts nothing from the others.
    A full cache starts again from empty, because tracking recent use would slow down every lookup.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.entries: dict[Any, T] = {}
        self.get = self.entries.get

    def put(self, key: object, value: T) -> T:
        if len(self.entries) >= self.limit:
            self.entries.clear()
        self.entries[key] = value
        return value
