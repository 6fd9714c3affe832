"""Facts: all that a traced method learns about its module, its globals and its closure.

Dynamo follows the functions here, and so guards compiled code on each fact as it is read.
"""

from __future__ import annotations

from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core.ownership import is_ours
from ..._core.tensors import are_plain
from ..._host import modules
from ..._host.dynamo import specialized
from ..._pointwise.modules import Activation, activate_as

# Every value that has been read has an index. These two are given, and each fact adds one more.
MODULE, FUNCTION = 0, 1

LITERALS = (bool, int, float, str, torch.dtype)
MISSING = NotImplemented  # This stands for an attribute or a global that does not exist.
_ACTIVATION_FORWARD = Activation.forward
_SEQUENTIAL_LOOP, _MODULE_LIST_LOOP = nn.Sequential.__iter__, nn.ModuleList.__iter__


class Access(Enum):
    ATTRIBUTE = "attribute"
    ITEM = "item"
    TYPE = "type"
    BOUND = "bound"  # Which arguments a `functools.partial` has bound.
    GLOBAL = "global"
    CELL = "cell"  # A variable of a function's closure, by its position.
    LAYERS = "layers"  # The names that a loop over a list of layers goes through.
    # The function that may be traced in place of calling a child, or None. The key is the most
    # children with contents that the child may have. With 0 it may have no children at all.
    FORWARD = "forward"


class Read(NamedTuple):
    parent: int
    access: Access
    key: Any = None


class FactKind(Enum):
    LITERAL = "literal"  # The fact's value is the number, string, dtype or None itself.
    IDENTITY = "identity"  # The same holds for a function, a class or a Python module.
    TENSOR = "tensor"  # The fact's value says whether the tensor is plain.
    OBJECT = "object"  # The fact's value is the object's class. Anything more takes another read.
    PROPERTY = "property"  # Reading it would run code that we have not seen, so it was not read.
    ABSENT = "absent"


class Fact(NamedTuple):
    read: Read
    kind: FactKind
    value: Any
    registry: str  # For a module's child, parameter or buffer, the dictionary that holds it.


Finding = tuple[FactKind, Any, str]  # This is a fact without its read, and is quick for Dynamo.


def look_up(values: list[Any], place: int, access: Access, key: Any) -> Finding:
    """Carry out a read, and append the value to `values`."""
    parent, registry = values[place], ""
    if access is Access.ATTRIBUTE:
        if not isinstance(parent, ModuleType) and _is_property(parent, key):
            values.append(None)
            return FactKind.PROPERTY, None, ""
        registry = modules.registry_of(parent, key) if isinstance(parent, nn.Module) else ""
        value = getattr(parent, key, MISSING)
    elif access is Access.ITEM:
        value = parent[key]
    elif access is Access.TYPE:
        value = type(parent)
    elif access is Access.BOUND:
        value = bound_by(parent)
    elif access is Access.LAYERS:
        value = layers_of(parent)
    elif access is Access.GLOBAL:
        value = parent.__globals__[key] if key in parent.__globals__ else MISSING  # noqa: SIM401
    elif access is Access.CELL:
        value = parent.__closure__[key].cell_contents
    else:
        value = traceable_forward(parent, key)
    values.append(value)

    if value is MISSING:
        return FactKind.ABSENT, None, ""
    if isinstance(value, Tensor):
        return FactKind.TENSOR, are_plain((value,)), registry
    if value is None or isinstance(value, LITERALS):
        return FactKind.LITERAL, specialized(value), registry
    if isinstance(value, (FunctionType, BuiltinFunctionType, type, ModuleType)):
        return FactKind.IDENTITY, value, ""
    return FactKind.OBJECT, type(value), registry


def bound_by(function: partial[Any]) -> str:
    """The number of its positional arguments and the names of its keywords, as words."""
    return " ".join([str(len(function.args)), *function.keywords])


def layers_of(value: Any) -> str | None:
    """The names in an `nn.Sequential` or an `nn.ModuleList`, each followed by a dot."""
    if not isinstance(value, nn.Module):
        return None
    loop = getattr(type(value), "__iter__", None)
    if loop is not _SEQUENTIAL_LOOP and loop is not _MODULE_LIST_LOOP:
        return None
    return ".".join([*modules.children(value), ""])


def _is_property(parent: object, name: str) -> bool:
    if isinstance(parent, (MethodType, partial)):
        return False
    return isinstance(getattr(type(parent), name, None), property)


def is_torchs(function: Any) -> bool:
    """Whether it is one of torch's own functions, and not a patch."""
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", "").partition(".")[0] == torch.__name__
    # The methods that are written in C have __objclass__.
    return isinstance(function, BuiltinFunctionType) or hasattr(function, "__objclass__")


def traceable_forward(child: nn.Module, most_layers: int = 0) -> Any:
    """The function that a call of `child` comes down to, or None if it has to be called."""
    if why_it_must_be_called(child, most_layers):
        return None
    own = modules.instance_method(child, "forward")
    forward = own if own is not None and hasattr(own, "plain") else type(child).forward
    if forward is _ACTIVATION_FORWARD:
        return activate_as
    return forward.plain if hasattr(forward, "plain") else forward  # Our layers have a plain twin.


def why_it_must_be_called(child: nn.Module, most_layers: int = 0) -> str | None:
    stateless = not modules.has_contents(child)
    is_linear = isinstance(child, nn.Linear) or type(child).__name__ == "Conv1D"
    has_too_much = (
        has_too_many_layers(child, most_layers) if modules.children(child) else not is_linear
    )
    if has_too_much and not stateless:
        return "it has parameters, buffers or children"
    if modules.is_intercepted(child, stateless):
        return "it has hooks"
    # By `kernelize`'s contract, a layer that it has swapped still computes what its class does.
    own = modules.instance_method(child, "forward")
    if not (own is None or is_ours(own) or modules.is_kernelized(child)):
        return "its forward has been replaced, by another kernel perhaps"
    return None


def has_too_many_layers(child: nn.Module, most_layers: int) -> bool:
    """A layer is a child with contents. If `most_layers` is 0, any child is too many."""
    if not most_layers:
        return len(modules.children(child)) > 0
    inner = [each for each in modules.children(child).values() if each is not None]
    return sum([modules.has_contents(each) for each in inner]) > most_layers
