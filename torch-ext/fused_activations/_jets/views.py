"""Gives the model's values the aliasing that they would have as tensors.

A jet never changes, so a write in place gives one view a new jet. The other views of that memory
catch up only if they are read again: the write is passed on to each base in turn, and the view that
is read is then taken afresh from its own base.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.geometry import Dims
from .._host.aliases import is_view_of, version_of
from .._host.saved_tensors import is_unshared
from .arguments import leaves, mapped
from .jet import Jet
from .rules.dispatch import compute


def with_item(x: Tensor, index: Any, item: Any) -> Tensor:
    x[index] = item
    return x


@dataclass(eq=False)
class Selection:
    """The call that took a view from `source`. The view is its result at that `position`.

    If it `may_copy`, as `reshape` and `contiguous` may, the base's strides decide whether it did.
    """

    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    source: Jet
    position: int
    may_copy: bool

    def of_jet(self, base: Jet) -> Jet:
        args, kwargs = self._arguments_with(base, lambda jet: jet)
        jet = leaves([compute(self.name, self.function, args, kwargs)])[self.position]
        jet.viewed = None
        return jet

    def of_tensor(self, base: Tensor) -> Tensor:
        args, kwargs = self._arguments_with(base, lambda jet: base.new_empty(jet.shape))
        return leaves([self.function(*args, **kwargs)])[self.position]

    def written(self, base: Jet, part: Jet) -> Jet:
        """What the base holds once `part` has been written to the view."""
        if self.name == "__getitem__":
            return compute("with_item_", with_item, (base, self.arguments[0][1], part), {})

        def write(whole: Tensor, values: Tensor) -> Tensor:
            self.of_tensor(whole).copy_(values)
            return whole

        jet = compute(f"a write through {self.name}", write, (base, part), {})
        jet.viewed = None
        return jet

    def _arguments_with(self, base: Any, other: Callable[[Jet], Any]) -> list[Any]:
        def swap(x: Any) -> Any:
            return base if x is self.source else other(x) if isinstance(x, Jet) else x

        return [mapped(swap, part) for part in self.arguments]


@dataclass(eq=False)
class View:
    """One of the model's tensors. Without a base, it has a memory to itself.

    Args:
        is_permuted: Whether its dimensions may lie in memory in another order than row-major.
            If it has neither a base nor `strides`, that means that its strides are not known.
    """

    jet: Jet
    is_permuted: bool = False
    base: View | None = None
    selection: Selection | None = None
    writes_seen: int = 0
    strides: Dims | None = None

    def layout(self) -> Tensor | None:
        """A meta tensor with the strides that the model's tensor would have, if they are known."""
        shape, dtype = self.jet.shape, self.jet.dtype
        if self.strides is not None:
            return torch.empty_strided(shape, self.strides, dtype=dtype, device="meta")
        if self.base and self.selection and (base := self.base.layout()) is not None:
            return self.selection.of_tensor(base)
        is_dense = self.selection is None or self.selection.name == "contiguous"
        is_known = is_dense and not self.is_permuted
        return torch.empty(shape, dtype=dtype, device="meta") if is_known else None

    def is_indexed(self) -> bool:
        return self.selection is not None and self.selection.name == "__getitem__"

    def shares_memory_with_base(self) -> bool:
        if not (self.base and self.selection and self.selection.may_copy):
            return self.base is not None
        with torch.inference_mode(False):  # That mode keeps no record of views.
            if (base := self.base.layout()) is not None:
                return is_view_of(self.selection.of_tensor(base), base)
        raise RuntimeError(
            f"the model writes in place where it matters whether {self.selection.name} has made a "
            "copy, and partials, laplacian and hessian do not know the strides that decide that. "
            "Clone its result, or compute out of place"
        )


@dataclass(eq=False)
class Memory:
    """What a view without a base shares with all that have been taken from it."""

    writes: int = 0
    # These views hold writes that their bases have yet to get. Each was taken from those before it.
    unsettled: tuple[View, ...] = ()
    # Plain tensors that would share this memory: each with its view, and its version counter.
    detached: tuple[tuple[Tensor, View, int], ...] = ()

    def read(self, view: View) -> Jet:
        for tensor, _, version in self.detached:
            if version_of(tensor) != version:
                raise TypeError(
                    "the model changes a value by writing to its detach() or its data, which "
                    "partials, laplacian and hessian cannot follow. Clone that, or compute out of "
                    "place"
                )
        while view.writes_seen != self.writes and self.unsettled:
            self._pass_write_on()
        if view.writes_seen != self.writes:
            if view.base and view.selection and view.shares_memory_with_base():
                view.jet = view.selection.of_jet(self.read(view.base))
            view.writes_seen = self.writes
        return view.jet

    def write(self, view: View, jet: Jet) -> None:
        """The view must have been read since the last write."""
        self.writes += 1
        self._hold(view, jet)
        # Passing on an assignment cannot fail, and a checkpoint must not be left to do it once.
        while self.unsettled and self.unsettled[-1].is_indexed():
            self._pass_write_on()
        if self.detached:
            self._update_detached()

    def detach(self, view: View) -> Tensor:
        """The view's value as a constant. It is a copy, since other jets may share the planes."""
        value = self.read(view).value().detach()
        if is_dynamo_compiling():
            return value
        with torch.inference_mode(False):  # That mode keeps no version counters.
            copy = value.clone()
            self.detached += ((copy.detach(), view, version_of(copy)),)
        return copy

    def _hold(self, view: View, jet: Jet) -> None:
        view.jet, view.writes_seen = jet, self.writes
        if not (self.unsettled and self.unsettled[-1] is view):
            self.unsettled += (view,)

    def _pass_write_on(self) -> None:
        view, self.unsettled = self.unsettled[-1], self.unsettled[:-1]
        if view.base and view.selection and view.shares_memory_with_base():
            self._hold(view.base, view.selection.written(view.base.jet, view.jet))

    def _update_detached(self) -> None:
        held = [(tensor, view) for tensor, view, _ in self.detached if not is_unshared(tensor)]
        self.detached = ()
        for tensor, view in held:
            tensor.copy_(self.read(view).value().detach())
        self.detached = tuple([(tensor, view, version_of(tensor)) for tensor, view in held])
