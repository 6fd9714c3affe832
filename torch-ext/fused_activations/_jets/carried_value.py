"""`CarriedValue`, on which a model is called. It turns each of torch's calls into a rule's.

It is no subclass of Tensor. Code that ignores `__torch_function__`, as TorchScript does, would read
a subclass's value and drop its derivatives. This way such code fails.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.carried import Carried
from .._host.dynamo import mend_reflected_matmul
from .._host.pytrees import declare_container, is_ddp_output
from .._pointwise.autograd import activated
from .arguments import leaves, mapped
from .jet import Jet
from .passes import Pass, refuse_to_store
from .rules.dispatch import compute
from .rules.structure import is_basic
from .rules.table import VIEWS, name_of, rule_for

# torch passes `inplace` on by name, but Dynamo passes it as the caller did.
_INPLACE_POSITIONS = {"relu": 1, "silu": 1, "mish": 1, "leaky_relu": 2, "elu": 2, "dropout": 3}


@dataclass(eq=False)
class Memory:
    """Counts the writes to what would be one piece of memory, if these values were tensors."""

    writes: int = 0


@dataclass(eq=False, repr=False)
class CarriedValue(Carried):
    """It is a dataclass so that DistributedDataParallel finds its tensors.

    A jet never changes, so a write in place gives this value a new one. If it was indexed out of
    another value, the write goes through to that `origin`. Any other view is then out of date.
    """

    jet: Jet
    owner: Pass
    memory: Memory
    writes_seen: int = 0
    origin: tuple[CarriedValue, Any] | None = None

    __array_ufunc__ = None  # NumPy's operators then leave the work to ours.
    requires_grad, is_nested, is_sparse, layout = True, False, False, torch.strided

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.matmul and is_dynamo_compiling() and not mend_reflected_matmul():
            raise TypeError(
                "this torch may swap the operands of @ as it compiles: use torch.matmul"
            )
        name, kwargs = name_of(function), kwargs or {}
        if len(args) - 1 == _INPLACE_POSITIONS.get(name):
            args, kwargs = args[:-1], {**kwargs, "inplace": args[-1]}
        return _call(name, function, args, kwargs)

    def example(self) -> Tensor:
        return torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)

    def activated(self, name: str, order: int, parameter: float) -> Any:
        return _call("activated", activated, (self, name, order, parameter), {})

    shape = property(lambda self: torch.Size(self.jet.shape))
    dtype = property(lambda self: self.jet.dtype)
    device = property(lambda self: self.jet.device)
    ndim = property(lambda self: len(self.jet.shape))
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_cpu = property(lambda self: self.device.type == "cpu")
    data = property(lambda self: self.detach())
    T = property(lambda self: self.permute(list(range(self.ndim))[::-1]))
    mT = property(lambda self: self.transpose(-1, -2))
    real = property(lambda self: _call("Tensor.real", attrgetter("real"), (self,), {}))
    imag = property(lambda self: _call("Tensor.imag", attrgetter("imag"), (self,), {}))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.jet.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def requires_grad_(self, requires_grad: bool = True) -> CarriedValue:
        return self

    def where(self, condition: Tensor, other: Any) -> Any:
        return _call("where", torch.where, (condition, self, other), {})

    def copy_(self, source: Any, non_blocking: bool = False) -> CarriedValue:
        self[...] = source
        return self

    def __setitem__(self, index: Any, item: Any) -> None:
        _call("with_item_", _with_item, (self, index, item), {})

    def __pos__(self) -> CarriedValue:
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return iter(_call("unbind", torch.unbind, (self,), {}))

    def __repr__(self) -> str:
        return f"CarriedValue(shape={self.jet.shape}, dtype={self.dtype})"

    def current(self) -> Jet:
        if self.writes_seen < 0:
            raise TypeError(
                "the model has taken its value apart as a pytree, as the transforms of torch.func "
                "do. laplacian and hessian cannot carry derivatives through that"
            )
        if self.writes_seen != self.memory.writes:
            raise RuntimeError(
                "the model reads a value after changing another view of it in place. laplacian "
                "and hessian cannot follow that: clone the view, or compute out of place"
            )
        return self.jet

    def overwrite(self, jet: Jet) -> None:
        if self.origin is None:
            self.memory.writes += 1
        else:
            whole, index = self.origin
            whole[index] = CarriedValue(jet, self.owner, Memory())
        self.jet, self.writes_seen = jet, self.memory.writes


def _with_item(x: Tensor, index: Any, item: Any) -> Tensor:
    x[index] = item
    return x


def _call(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    given = leaves((*args, *kwargs.values()) if kwargs else args)
    values = [x for x in given if isinstance(x, CarriedValue)]
    owner, target = values[0].owner, args[0] if args else None
    owner.admit(name, kwargs, [x.jet for x in values])
    in_place = (name[-1] == "_" and name[-2] != "_") or kwargs.get("inplace", False)
    cannot_rebind = name == "Tensor.__setitem__" or (in_place and rule_for(name) is None)
    if cannot_rebind and not isinstance(target, CarriedValue):
        refuse_to_store(name)
    if not torch.is_grad_enabled():  # The model has switched them off, so it wants a constant.
        if in_place:
            refuse_to_store(f"{name} under no_grad")
        with torch.set_grad_enabled(owner.records):
            args, kwargs = mapped(_constant, args), mapped(_constant, kwargs)
        return function(*args, **kwargs)

    args, kwargs = mapped(_jet_of, args), kwargs and mapped(_jet_of, kwargs)
    if owner.records:
        result = compute(name, function, args, kwargs)
    else:
        with torch.no_grad():
            result = compute(name, function, args, kwargs)
    if in_place:
        return _store(name, owner, target, result)
    if name in VIEWS and isinstance(target, CarriedValue):
        return _views(name, target, args, result)
    if isinstance(result, Jet):
        return CarriedValue(result, owner, Memory())
    return mapped(lambda x: CarriedValue(x, owner, Memory()) if isinstance(x, Jet) else x, result)


def _jet_of(x: Any) -> Any:
    return x.current() if isinstance(x, CarriedValue) else x


def _constant(x: Any) -> Any:
    return x.current().value().detach() if isinstance(x, CarriedValue) else x


def _store(name: str, owner: Pass, target: Any, result: Any) -> Any:
    """The result of a call in place."""
    if not isinstance(target, CarriedValue):
        if is_dynamo_compiling():
            refuse_to_store(name)
        owner.superseded = target.detach()
        return CarriedValue(result.to(target.dtype), owner, Memory())
    with torch.set_grad_enabled(owner.records):
        jet = result if isinstance(result, Jet) else owner.basis.constant(result)
        jet = jet.to(target.dtype)
    if jet.shape != target.jet.shape and name.removesuffix("_") not in VIEWS:
        raise RuntimeError(f"{name} cannot write shape {jet.shape} over shape {target.jet.shape}")
    target.overwrite(jet)
    return target


def _views(name: str, base: CarriedValue, args: Any, result: Any) -> Any:
    if result is args[0]:
        return base
    is_copy = isinstance(result, Jet) and result.dtype is not base.dtype
    is_copy = is_copy or (name == "__getitem__" and not is_basic(args[1]))
    origin = (base, args[1]) if name == "__getitem__" and not is_copy else None
    memory = Memory() if is_copy else base.memory

    def view(x: Any) -> Any:
        return (
            CarriedValue(x, base.owner, memory, memory.writes, origin) if isinstance(x, Jet) else x
        )

    return mapped(view, result)


def _method(function: Any, is_reversed: bool = False) -> Callable[..., Any]:
    name = name_of(function)

    def method(self: CarriedValue, *args: Any, **kwargs: Any) -> Any:
        return _call(name, function, (*args, self) if is_reversed else (self, *args), kwargs)

    return method


def _add_methods() -> None:
    """Every method of a tensor is there. One that has no rule takes the generic path."""
    special = "getitem array float dlpack bool int mod rmod floordiv rfloordiv"
    for name in [*[f"__{name}__" for name in special.split()], *dir(Tensor)]:
        is_public = not name.startswith("_") or name.strip("_") in special.split()
        if is_public and callable(getattr(Tensor, name)) and name not in vars(CarriedValue):
            setattr(CarriedValue, name, _method(getattr(Tensor, name)))
    for name in "add", "sub", "mul", "truediv", "pow", "matmul":
        function = "div" if name == "truediv" else name
        setattr(CarriedValue, f"__{name}__", _method(getattr(torch, function)))
        setattr(CarriedValue, f"__r{name}__", _method(getattr(torch, function), is_reversed=True))
        if name != "matmul":
            setattr(CarriedValue, f"__i{name}__", _method(getattr(Tensor, f"{function}_")))
    for name in "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge":
        setattr(CarriedValue, f"__{name}__", _method(getattr(torch, name)))


def _flatten(x: CarriedValue) -> tuple[list[Tensor], Any]:
    """With `static_graph`, DistributedDataParallel synchronises only if it can do this."""
    with torch.set_grad_enabled(x.owner.records):
        planes = x.current().planes()
    return [planes], (x, planes)


def _unflatten(tensors: Any, context: Any) -> CarriedValue:
    (new,), (x, planes) = tensors, context
    if new is planes:
        return x
    if is_ddp_output(new):
        return CarriedValue(x.jet.with_planes(new), x.owner, Memory())
    return CarriedValue(x.jet, x.owner, Memory(), writes_seen=-1)  # The caller may never use it.


_add_methods()
declare_container(CarriedValue, _flatten, _unflatten)
