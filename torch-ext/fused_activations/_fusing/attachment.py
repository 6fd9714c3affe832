"""Ties a runner to one module, without changing the module's class.

A bound method in a module's `__dict__` would have two faults. It would form a cycle, so that `del`
could not free the model. And a copy or a replica of the module would inherit it, and go on running
the original. So our methods are bound to an `Attachment`, which refers to its module weakly, and
which also takes over the two methods through which modules are copied. A copy that is made by hand
from the module's `__dict__` does not get our methods at all, and so runs its own code.
"""

from __future__ import annotations

import copy
import copyreg
import inspect
import weakref
from collections.abc import Iterator
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any, Protocol

from torch import Tensor, nn
from torch.compiler import is_compiling

from .._host import modules
from .bind.recognition import Refusal
from .bind.runner import Runner
from .peers.parallel import forward_holders
from .trace.methods import FEED_FORWARD, GATE
from .trace.outlining import outline

_REDUCE = "__reduce_ex__"  # `copy` and `pickle` both look this up on the instance.


class _State(dict[str, Any]):
    """A fused module's `__dict__`. Our methods can be looked up in it, but are not listed."""

    def _listed(self) -> dict[str, Any]:
        """The entries without our methods, except for Dynamo and as accelerate's saved forward."""
        return {
            name: value
            for name, value in super().items()
            if not isinstance(_owner(value), Attachment)
            or name == modules.PUT_ASIDE
            or is_compiling()
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed())

    def __len__(self) -> int:
        return len(self._listed())

    def keys(self) -> Any:
        return self._listed().keys()

    def values(self) -> Any:
        return self._listed().values()

    def items(self) -> Any:
        return self._listed().items()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """A parametrised module deep-copies its own `__dict__`. Such a copy is fused too."""
        attachment, state = _owner(self[_REDUCE]), copy.deepcopy(self._listed(), memo)
        twin = memo.get(id(attachment.module()))
        if twin is None:
            return state
        vars(twin).update(state)
        if attachment_of(twin) is None:
            attachment._attach_twin(twin, attachment.runner.for_copy())
        return vars(twin)


def _owner(value: object) -> Any:
    return value.__self__ if isinstance(value, MethodType) else None


class ForwardRunner(Protocol):
    """Takes the place of a forward with any arguments, which is not traced."""

    def call(self, module: nn.Module, runner: Runner, args: Any, kwargs: Any) -> Any: ...


class Attachment:
    """Puts the runner in place of the module's method of that name.

    With a `forward_runner`, that takes the place of `forward`, and is handed the runner. Experts
    have one, and if they have a gate, that is their method.
    """

    def __init__(
        self,
        module: nn.Module,
        method: str,
        runner: Runner,
        forward_runner: ForwardRunner | None = None,
    ) -> None:
        self.method, self.runner, self.forward_runner = method, runner, forward_runner
        self.reference = weakref.ref(module, self._outlive)
        self._class = type(module)
        self._state: dict[str, Any] = _State(vars(module))
        object.__setattr__(module, "__dict__", self._state)
        self._replaced: Any = None  # This is the function of a kernelized layer, if there was one.
        self.outlined_method = _with_piece_run_by(runner, getattr(type(module), method))

    def attach(self) -> None:
        module = self.module()
        if self.forward_runner is None or self.method != "forward":
            self._replaced = modules.instance_method(module, self.method)
            make_entry = _outlined_entry if self.outlined_method else _entry
            entry = make_entry(getattr(type(module), self.method), self.method)
            vars(module)[modules.method_slot(module, self.method)] = MethodType(entry, self)
        if self.forward_runner is not None:
            forward = MethodType(_forward_entry(type(module).forward), self)
            for holder, name in forward_holders(module):
                setattr(holder, name, forward)
            if modules.instance_method(module, "forward") is None:
                vars(module)[modules.method_slot(module, "forward")] = forward
        self._take_over_copying(module)

    def _take_over_copying(self, module: nn.Module) -> None:
        vars(module)[_REDUCE] = self._reduce_module
        vars(module)[modules.REPLICATE] = self._replicate_module

    def detach(self) -> None:
        """If other code has wrapped our method meanwhile, that method only passes calls on."""
        module, self.runner = self.module(), self.runner.for_copy()  # Replicas share theirs.
        self.runner.stopped = Refusal("it has been unfused")
        in_place = [method for method in {self.method, "forward"} if self.is_in_place(method)]
        for holder, name in forward_holders(module):
            if self._is_mine(getattr(holder, name)):
                setattr(holder, name, MethodType(type(module).forward, module))
        self._state = dict(vars(module))
        self._remove_from(self._state)
        object.__setattr__(module, "__dict__", self._state)
        for method in in_place:
            slot, replaced = (
                modules.method_slot(module, method),
                method == self.method and self._replaced,
            )
            if replaced or slot != method:
                vars(module)[slot] = MethodType(replaced or getattr(type(module), method), module)

    def is_in_place(self, method: str = "") -> bool:
        module = self.module()
        return self._is_mine(
            module.__dict__.get(modules.method_slot(module, method or self.method))
        )

    def is_called(self, method: str = "") -> bool:
        """Whether it is in place, or else is the forward that transformers' parallelism calls."""
        if self.is_in_place(method):
            return True
        holders = forward_holders(self.module()) if (method or self.method) == "forward" else []
        return any([self._is_mine(getattr(holder, name)) for holder, name in holders])

    def module(self) -> nn.Module:
        """If only a bound method has outlived the module, a new one is made from its state."""
        module = self.reference()
        if module is None:
            module = object.__new__(self._class)
            vars(module).update(self._state)
        return module

    def _outlive(self, reference: object) -> None:
        self._remove_from(self._state)  # That breaks the cycle through the module's state.

    def _is_mine(self, value: object) -> bool:
        return _owner(value) is self

    def _remove_from(self, state: dict[str, Any]) -> None:
        for name in [name for name, value in dict.items(state) if self._is_mine(value)]:
            del state[name]

    def _attach_twin(self, twin: nn.Module, runner: Runner) -> None:
        if self.is_in_place():
            Attachment(twin, self.method, runner, copy.copy(self.forward_runner)).attach()

    def _replicate_module(self) -> nn.Module:
        module = self.module()
        replica = getattr(type(module), modules.REPLICATE)(module)
        self._remove_from(vars(replica))
        self._attach_twin(replica, self.runner)  # It lives for one step, so it must not retrace.
        return replica

    def _reduce_module(self, protocol: int) -> Any:
        """A copy is fused as the original is, but a pickle holds nothing of ours."""
        module = self.module()
        reduced: Any = type(module).__reduce_ex__(module, protocol)
        if len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced  # The class has a way of its own, which does not use its `__dict__`.
        make, arguments, state, *rest = reduced
        state = dict(state)
        if modules.has_accelerate_hook(module) and self.is_in_place("forward"):
            if self.method == GATE and self.is_in_place():
                state[GATE] = vars(module)[GATE]
            return make, arguments, state, *rest  # accelerate needs the method to stay.
        self._remove_from(state)
        is_ordinary = arguments == (type(module),) and make is copyreg.__newobj__  # type: ignore[attr-defined]
        return _FusedTwin(self) if is_ordinary else make, arguments, state, *rest

    def __deepcopy__(self, memo: dict[int, Any]) -> Attachment:
        """This serves accelerate's wrappers, which hold our method."""
        twin = copy.deepcopy(self.module(), memo)
        runners = self.runner.for_copy(), copy.copy(self.forward_runner)
        attachment = attachment_of(twin) or Attachment(twin, self.method, *runners)
        attachment._take_over_copying(twin)
        return attachment

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle of a method of ours then looks the method's name up on the module itself."""
        return next, (iter([self.module()]),)


class _FusedTwin:
    """Makes the empty module that a copy starts from. In a pickle, it is `object.__new__`."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def __call__(self, cls: type[nn.Module]) -> nn.Module:
        twin = object.__new__(cls)
        self._attachment._attach_twin(twin, self._attachment.runner.for_copy())
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (object, "__new__")


def attach(
    module: nn.Module, method: str, runner: Runner, forward_runner: ForwardRunner | None = None
) -> None:
    """This replaces any earlier attachment."""
    if previous := attachment_of(module):
        previous.detach()
    Attachment(module, method, runner, forward_runner).attach()


def attachment_of(module: nn.Module) -> Attachment | None:
    attachment = _owner(module.__dict__.get(_REDUCE))
    return attachment if isinstance(attachment, Attachment) else None


@lru_cache(maxsize=1024)
def _entry(original: Any, name: str) -> FunctionType:
    """The function that takes the place of a class's method, and looks like that method."""
    code = getattr(original, "__code__", None)
    keywords = list(code.co_varnames[1:2]) if code else []
    get, type_of = getattr, type  # The original's globals may have other things by these names.

    def entry(attachment: Attachment, /, *args: Any, **kwargs: Any) -> Tensor:
        module = attachment.reference()
        if module is None:
            module = attachment.module()
        function = get(type_of(module), attachment.method)
        if args and not (args[1:] or kwargs):
            return attachment.runner.call(module, function, args[0])
        if not args and [*kwargs] == keywords and function is original:
            return attachment.runner.call(module, function, kwargs[keywords[0]])
        return function(module, *args, **kwargs)

    method = disguised(entry, original, name)
    if name == FEED_FORWARD and len(inspect.signature(original).parameters) == 2:
        return _with_bare_signature(method, keywords[0])
    return method


def _with_bare_signature(method: FunctionType, keyword: str) -> FunctionType:
    """BERT inspects its method's signature, which torch 2.11 compiles only if it has no globals."""

    def bare(attachment: Attachment, /, x: Tensor) -> Tensor:
        return method(attachment, x)

    code = bare.__code__.replace(co_varnames=("attachment", keyword))
    twin = FunctionType(code, {"__builtins__": {}}, method.__name__, None, bare.__closure__)
    twin.__module__ = __name__
    return twin


@lru_cache(maxsize=1024)
def _outlined_entry(original: Any, name: str) -> FunctionType:
    """Like `_entry`, for a method of which the runner takes only a piece."""
    function = inspect.unwrap(original)
    code, get, type_of = function.__code__, getattr, type

    def entry(attachment: Attachment, /, *args: Any, **kwargs: Any) -> Any:
        module = attachment.module()
        method = get(type_of(module), attachment.method)
        if method is original and function.__code__ is code and not attachment.runner.stopped:
            method = attachment.outlined_method
        return method(module, *args, **kwargs)

    return disguised(entry, original, name)


@lru_cache(maxsize=1024)
def _forward_entry(original: Any) -> FunctionType:
    """Like `_entry`, for a `ForwardRunner`. If experts have a gate, it must still be ours."""
    type_of = type

    def entry(attachment: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        module = attachment.module()
        if attachment.method == "forward" or attachment.is_in_place():
            return attachment.forward_runner.call(module, attachment.runner, args, kwargs)
        return type_of(module).forward(module, *args, **kwargs)

    return disguised(entry, original, "forward")


def _with_piece_run_by(runner: Runner, method: Any) -> Any:
    parts = outline(method) if runner.options.outlined else None
    if parts is None:
        return None
    piece = parts.piece
    return parts.around(lambda module, x: runner.call(module, piece, x))


def disguised(wrapper: Any, original: Any, name: str) -> FunctionType:
    """A copy of `wrapper` in which TorchScript and `inspect` see `original`.

    TorchScript reads the source of `__wrapped__`, but looks its names up among the wrapper's
    globals. So the copy has the original's globals, and `wrapper` must use none. It also gets code
    of its own, because Dynamo assumes that one code object always runs with the same globals.
    """
    namespace = getattr(original, "__globals__", {"__builtins__": __builtins__})
    twin = FunctionType(wrapper.__code__.replace(), namespace, name, None, wrapper.__closure__)
    twin.__module__, twin.__wrapped__ = wrapper.__module__, original  # type: ignore[attr-defined]
    return twin
