"""One dictionary for all that is worked out once and looked up on every call."""

from __future__ import annotations

from typing import TypeVar

T = TypeVar("T")

# Every new shape makes an entry, so their number is capped. Dropping one recompiles nothing.
_MOST_ENTRIES = 8192
_entries: dict = {}
recall = _entries.get


def remember(key: object, value: T) -> T:
    if len(_entries) >= _MOST_ENTRIES:
        _entries.clear()
    _entries[key] = value
    return value
