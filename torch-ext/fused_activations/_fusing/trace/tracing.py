"""Finds out what a module's method computes, by running it on symbols instead of tensors.

The method runs in a sandbox. Whatever it reads from outside becomes a fact, and whatever it calls
becomes a step, or is itself traced, or makes the trace fail. So as long as the facts hold, the
steps are exactly what the method would do.
"""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, Callable

import torch.nn.functional as F
from torch import Tensor, nn

from ..._host.distributed import is_zero_3s_linear
from ..._pointwise.functional import activate
from .conv1d import operands_of_conv1d
from .facts import FUNCTION, LITERALS, MODULE, Access, Fact, FactKind, Finding, Read
from .methods import FEED_FORWARD
from .sandbox import last_test_for_none, may_yet_test_for_none, sandboxed
from .symbols import METADATA, Slot, Step, Symbol, Unproven, meaning, refuse

_PURE_BUILTINS = ("abs", "bool", "float", "getattr", "hasattr", "int", "len", "max", "min", "str")
_STEP_LIMIT = 256
_PATH_LIMIT = 8
# A program checks all its facts again after each call of a child, so a long list would be slow.
_CALLS_IN_A_LIST = 4
_ANY_NUMBER = 2**30
_MAY_BE_NONE = "tests for None after it calls a child, which could return None"
_CALLED_BY_FUNCTIONAL = {
    "relu": {"relu", "relu_"},
    "sigmoid": {"Tensor.sigmoid"},
    "tanh": {"Tensor.tanh"},
}


class MissingFact(BaseException):
    """A tracer's `look_up` raises this if it cannot carry out the read. Nothing here catches it."""


class Ref:
    """Stands for an object outside the method. Whatever is read from it becomes a fact."""

    def __init__(self, tracer: Tracer, index: int) -> None:
        object.__setattr__(self, "place", (tracer, index))

    def __getattribute__(self, name: str) -> Any:
        tracer, index = _place(self)
        return tracer.read(Read(index, Access.ATTRIBUTE, name))

    def __getitem__(self, key: Any) -> Any:
        tracer, index = _place(self)
        if not isinstance(key, LITERALS):
            raise Unproven("indexes an object with something other than a constant")
        return tracer.read(Read(index, Access.ITEM, key))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tracer, index = _place(self)
        return tracer.call(index, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        tracer, index = _place(self)
        return tracer.loop_over(index)

    # Python would otherwise answer these itself, and the trace would take the answer for a fact.
    __bool__ = __contains__ = __eq__ = __ne__ = refuse("tests an object of its own")
    __repr__ = __hash__ = refuse("inspects an object of its own")


def _place(ref: Ref) -> tuple[Tracer, int]:
    return object.__getattribute__(ref, "place")


class Tracer:
    """Traces `function(module, x)` along each way that its tests of dtypes can go.

    Args:
        look_up: Carries out a read that no fact answers yet.
        excluded: The names of children that must be called, whatever they are.
    """

    def __init__(
        self, function: Any, look_up: Callable[..., Finding], excluded: tuple[str, ...]
    ) -> None:
        self.facts: list[Fact] = []
        self.implied: set[str] = set()  # The steps also go through these names under `torch`.
        self.listed: set[int] = set()  # The indices of the layers that a loop has gone through.
        self._function, self._look_up, self.excluded = function, look_up, excluded
        # A child can change anything, so a read counts as new after each call of one.
        self._indices: dict[tuple[Read, int], int] = {}
        self._running: list[tuple[int, FunctionType]] = []
        self._steps: list[Step] = []
        self._choices: list[bool] = []
        self._caller: int | None = None

    def paths(self) -> list[list[Step]]:
        """The steps of each way through the method. The last step of each is its "return"."""
        if not isinstance(self._function, FunctionType):
            raise Unproven("is not a Python function")
        code = self._function.__code__
        if code.co_argcount < 2 or code.co_argcount - len(self._function.__defaults__ or ()) > 2:
            raise Unproven("does not take exactly one argument")
        paths: list[list[Step]] = []
        pending: list[list[bool]] = [[]]
        while pending:
            self._choices = pending.pop()
            given, self._steps = len(self._choices), []
            result = self._follow(FUNCTION, (Ref(self, MODULE), self.record("input")), {})
            if type(result) is not Symbol:
                raise Unproven("does not return one tensor")
            self.record("return", None, (result,))
            paths.append(self._steps)
            pending += [[*self._choices[:i], False] for i in range(given, len(self._choices))]
            if len(paths) + len(pending) > _PATH_LIMIT:
                raise Unproven("has too many branches")
        return paths

    def fact(self, index: int) -> Fact:
        return self.facts[index - 2]

    def path(self, index: int) -> str:
        """The names through which the module reaches the value, joined by dots."""
        parent, _, key = self.fact(index).read
        return str(key) if parent in (MODULE, FUNCTION) else f"{self.path(parent)}.{key}"

    def read(self, read: Read) -> Any:
        """What the method gets for a read."""
        index = self._index_of(read)
        fact = self.fact(index)
        is_fixed = fact.kind not in (FactKind.TENSOR, FactKind.OBJECT)  # The program rereads those.
        if is_fixed and read.access is not Access.FORWARD and self._may_have_changed(read.parent):
            raise Unproven("reads a setting of a child after calling it, which could change it")
        if fact.kind is FactKind.LITERAL:
            return fact.value
        if fact.kind is FactKind.TENSOR:
            return self.record("tensor", index)
        if fact.kind is FactKind.PROPERTY:
            raise Unproven(f"reads the property {read.key}")
        if fact.kind is FactKind.ABSENT:
            return self._builtin(read.key) if read.access is Access.GLOBAL else _absent(read.key)
        return Ref(self, index)

    def loop_over(self, index: int) -> Iterator[Any]:
        """What the method gets from a loop over the value with that index."""
        names = self.read(Read(index, Access.LAYERS))
        if names is None:
            raise Unproven("loops over something other than a list of layers")
        for name in names.split(".")[:-1]:
            read = Read(index, Access.ATTRIBUTE, name)
            self.listed.add(self._index_of(read))
            yield self.read(read)
            if len(self.called_children()) > _CALLS_IN_A_LIST:
                raise Unproven("calls too many other layers")

    def called_children(self) -> list[int]:
        return [step.target for step in self._steps if step.op == "child"]

    def calls_before_last_read(self) -> int:
        """The most children that any path has called before it reads something."""
        return max([calls for _, calls in self._indices], default=0)

    def _may_have_changed(self, index: int) -> bool:
        """Whether the value is, or belongs to, a child that has run since the guard did."""
        if index in (MODULE, FUNCTION) or self.fact(index).kind is not FactKind.OBJECT:
            return False
        was_called = self.path(index) in map(self.path, self.called_children())
        return was_called or self._may_have_changed(self.fact(index).read.parent)

    def _index_of(self, read: Read) -> int:
        """The index of the read's value. A function or a module keeps the index it first had."""
        key = read, len(self.called_children())
        if key not in self._indices:
            self.facts.append(fact := Fact(read, *self._look_up(*read)))
            same = [
                index
                for index, other in enumerate(self.facts, 2)
                if other is fact or (other.kind is FactKind.IDENTITY and other.value is fact.value)
            ]
            self._indices[key] = same[0 if fact.kind is FactKind.IDENTITY else -1]
        return self._indices[key]

    def _builtin(self, name: str) -> Any:
        if name == "isinstance":
            return self._isinstance
        if name not in _PURE_BUILTINS:
            raise Unproven(f"calls {name}")
        return getattr(builtins, name)

    def _isinstance(self, value: Any, kinds: Any) -> Any:
        classes = tuple(
            self.fact(_place(kind)[1]).value if type(kind) is Ref else kind
            for kind in (kinds if type(kinds) is tuple else (kinds,))
        )
        if type(value) is Symbol:
            return self.record("isinstance", _instance_test(classes), (value,))
        if type(value) is not Ref:
            return isinstance(value, classes)
        kind = self.fact(self._index_of(Read(_place(value)[1], Access.TYPE))).value
        return issubclass(kind, classes)

    def call(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What the method gets when it calls the value with that index."""
        if index == MODULE:
            raise Unproven("calls its own module")
        fact = self.fact(index)
        ref: Any = Ref(self, index)
        target = fact.value
        if fact.kind is FactKind.OBJECT:
            if issubclass(target, nn.Module):
                return self._call_child(index, args, kwargs)
            if target is MethodType:
                return ref.__func__(ref.__self__, *args, **kwargs)
            if target is partial:
                count, *names = self.read(Read(index, Access.BOUND)).split()
                bound = [ref.args[i] for i in range(int(count))]
                keywords = {name: ref.keywords[name] for name in names}
                return ref.func(*bound, *args, **{**keywords, **kwargs})
        elif target is activate:
            return self.record("activate", target, args, kwargs)
        elif name := _torch_name(target):
            return self.call_torch(name, target, *args, **kwargs)
        elif isinstance(target, FunctionType):
            return self._follow(index, args, kwargs)
        elif isinstance(target, BuiltinFunctionType) and target.__module__ == "math":
            return target(*args, **kwargs)
        raise Unproven(f"calls {fact.read.key}")

    def _follow(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self._function if index == FUNCTION else self.fact(index).value
        if last_test_for_none(function.__code__) >= 0 and self.called_children():
            raise Unproven(_MAY_BE_NONE)
        outer = self._running
        try:
            copy = sandboxed(
                function,
                Ref(self, index),
                lambda name: self.read(Read(index, Access.GLOBAL, name)),
                lambda position: self.read(Read(index, Access.CELL, position)),
            )
            self._running = [*outer, (index, copy)]
            return copy(*args, **kwargs)
        except Unproven:
            raise
        except Exception as error:  # It was written for tensors, and can fail in any way.
            raise Unproven(f"cannot be followed ({type(error).__name__}: {error})") from None
        finally:
            self._running = outer

    def _call_child(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Trace a simple child's forward. Any other child will really be called."""
        symbols = [x for x in (*args, *kwargs.values()) if type(x) is Symbol]
        is_excluded = self.path(index).partition(".")[0] in self.excluded
        read = Read(index, Access.FORWARD, self._most_layers(index, len(symbols)))
        forward = None if is_excluded else self.read(read)
        if forward is not None:
            before, outer = list(self._steps), self._caller
            positions, self._caller = [x.of_step for x in symbols], index
            try:
                result = forward(Ref(self, index), *args, **kwargs)
                if type(result) is Symbol and self._is_worth_tracing(index, len(before), positions):
                    return self._as_linear(len(before), result)
            except Unproven:
                pass
            finally:
                self._caller = outer
            self._steps[:] = before
            for symbol, position in zip(symbols, positions):
                symbol.of_step = position
        if may_yet_test_for_none():
            raise Unproven(_MAY_BE_NONE)
        result = self.record("child", index, args, kwargs)
        for place, function in self._running:  # Python reads a closure without asking us.
            for position, cell in enumerate(function.__closure__ or ()):
                cell.cell_contents = self.read(Read(place, Access.CELL, position))
        return result

    def _most_layers(self, index: int, tensors: int) -> int:
        """How many layers a child may hold, and still be traced."""
        # BERT's two halves hold linear layers of their own. So may a child that takes two tensors,
        # which can be a gate that is built from modules.
        is_half_or_gate = self._function.__name__ == FEED_FORWARD or tensors == 2
        if is_half_or_gate and self.fact(index).read.parent == MODULE:
            return _ANY_NUMBER
        # In a list, diffusers' GEGLU holds one. A child with more may be an MLP by itself.
        return int(index in self.listed)

    def _is_worth_tracing(self, index: int, start: int, inputs: list[int]) -> bool:
        """False for a subclass of `nn.Linear` whose steps do more to x than project it.

        Called as a module, such a layer is one step, next to which an activation can be found.
        """
        if not issubclass(self.fact(index).value, nn.Linear):
            return True
        steps = [step for step in self._steps[start:] if step.op not in METADATA]
        users = [step for step in steps if set(step.inputs()) & set(inputs)]
        return [step.op for step in users] == ["linear"] and users[0] is steps[-1]

    def _as_linear(self, start: int, result: Symbol) -> Symbol:
        """If a child's steps are those of a Conv1D with plain tensors, make them a linear one."""
        found = operands_of_conv1d(self._steps, start)
        if not found or result.of_step != len(self._steps) - 1 or _torch_name(F.linear) != "linear":
            return result
        facts = [self._steps[i].target for i in found[1:]]
        if not all(self.fact(index).value for index in facts):
            return result
        del self._steps[start:]
        weight, bias = (self.record("tensor", index) for index in facts)
        return self.record("linear", F.linear, (Symbol(self, found[0].step), weight.t(), bias))

    def call_torch(self, name: str, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call of a function of torch's, or of the method that `target` names."""
        # A call without a symbol, such as torch.rand(()), could have any effect at all.
        on_symbols = any(type(x) is Symbol for x in _leaves((*args, *kwargs.values())))
        if "out" in kwargs or name == "tensor" or not on_symbols:
            raise Unproven(f"calls {name}")
        if name == "dropout" and target is F.dropout:
            settings = dict(zip(("input", "p", "training"), args), **kwargs)
            p, training = settings.get("p", 0.5), settings.get("training", True)
            if isinstance(p, (int, float)) and (p == 0 or (training is False and 0 <= p <= 1)):
                return settings["input"]  # torch, too, returns the very same tensor.
        if name == "type_as" and [*map(type, args)] == [Symbol, Symbol]:  # It reads no values.
            self.implied.add("Tensor.type_as")
            device, dtype = (self.record(op, None, args[1:]) for op in ("device", "dtype"))
            return self.record("to", "to", (args[0], device, dtype))
        position = _inplace_position(target)
        flagged = args[position] if position < len(args) else kwargs.get("inplace")
        mutates = name.endswith("_") or bool(flagged)
        result = self.record(meaning(name, kwargs), target, args, kwargs, mutates)
        step = self._steps[-1]
        if name == "chunk" and (step.argument(1, "chunks"), step.argument(2, "dim")) == (2, -1):
            return result[0], result[1]
        return result

    def record(
        self, op: str, target: Any = None, args: Any = (), kwargs: Any = None, mutates: bool = False
    ) -> Symbol:
        if len(self._steps) >= _STEP_LIMIT:
            raise Unproven("is too long")
        keywords = {name: _encode(value) for name, value in (kwargs or {}).items()}
        self._steps.append(Step(op, target, _encode(args), keywords, mutates, self._caller))
        self.implied |= _implied_names(target)
        if not mutates:
            return Symbol(self, len(self._steps) - 1)
        if not args or type(args[0]) is not Symbol:
            raise Unproven("works in place")
        args[0].of_step = len(self._steps) - 1
        return args[0]

    def branch(self, condition: Symbol) -> bool:
        """Choose a way at a test of a dtype or a class. `paths` will come back for the other."""
        step = self._steps[condition.of_step]
        on_dtypes = {self._steps[i].op for i in step.inputs()} == {"dtype"}
        if self._caller is not None or not (step.op == "isinstance" or on_dtypes):
            raise Unproven("has a branch on a tensor")
        position = sum(step.op == "branch" for step in self._steps)
        if position == len(self._choices):
            self._choices.append(True)
        self.record("branch", self._choices[position], (condition,))
        return self._choices[position]


def _absent(name: str) -> None:
    raise AttributeError(f"there is no attribute {name}")


@lru_cache(maxsize=256)
def _instance_test(classes: tuple[type, ...]) -> Callable[[object], bool]:
    """It is cached so that every path through a method gets the very same function."""
    return lambda value: isinstance(value, classes)


def _inplace_position(target: Any) -> int:
    """Where a function of torch.nn.functional takes `inplace`, or else a position beyond any."""
    code = getattr(target, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return names.index("inplace") if "inplace" in names else _STEP_LIMIT


def _torch_name(function: Any) -> str | None:
    """The name of one of torch's own functions. A patch fails this, however it is disguised."""
    if isinstance(function, BuiltinFunctionType):
        own = (function.__module__ or "").partition(".")[0] == "torch"
        return function.__name__ if own else None
    if not isinstance(function, FunctionType):
        return None
    if function.__globals__ is vars(F):
        return function.__code__.co_name
    return "linear" if is_zero_3s_linear(function) else None


def _implied_names(target: Any) -> set[str]:
    """The public names under `torch` that a step with this target calls without reading them."""
    if isinstance(target, str):
        return {f"Tensor.{target}"}
    if isinstance(target, FunctionType):
        return _CALLED_BY_FUNCTIONAL.get(target.__name__, set())
    if getattr(target, "__module__", None) != "_operator":
        return set()
    names = f"__{target.__name__}__", f"__r{target.__name__}__"
    return {f"Tensor.{name}" for name in names if hasattr(Tensor, name)}


def _leaves(value: Any) -> list[Any]:
    if type(value) in (tuple, list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value.start, value.stop, value.step] if type(value) is slice else [value]


def _encode(value: Any) -> Any:
    """A step's arguments, with a slot in place of each symbol."""
    if type(value) is Symbol:
        return Slot(value.of_step)
    if type(value) in (tuple, list):
        return type(value)(map(_encode, value))
    for leaf in _leaves(value):
        if type(leaf) is Ref or not (leaf is None or leaf is ... or isinstance(leaf, LITERALS)):
            raise Unproven("computes with an object of its own")
    return value
