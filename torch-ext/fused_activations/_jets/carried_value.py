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
from .._host.dynamo import REFLECTED, operators_are_mended
from .._host.pytrees import declare_container, is_ddp_output
from .._pointwise.autograd import activated
from . import aliasing
from .arguments import leaves, mapped
from .jet import Jet
from .passes import Pass, refuse_to_store
from .points import MixingError
from .rules.dispatch import compute
from .rules.table import VIEWS, name_of, out_of_place, rule_for
from .views import Memory, View, with_item

# torch passes `inplace` on by name, but Dynamo passes it as the caller did.
_INPLACE_POSITIONS = {"relu": 1, "silu": 1, "mish": 1, "leaky_relu": 2, "elu": 2, "dropout": 3}


@dataclass(eq=False, repr=False)
class CarriedValue(Carried):
    """It is a dataclass so that DistributedDataParallel finds its tensors.

    A value with a `fault`, an error's class and message, raises that error if it is ever used.
    """

    contents: View
    owner: Pass
    memory: Memory
    fault: tuple[type[Exception], str] | None = None

    __array_ufunc__ = None  # NumPy's operators then leave the work to ours.
    requires_grad, is_nested, is_sparse, layout = True, False, False, torch.strided

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            for method, reflected in REFLECTED.items():
                if function is reflected:
                    return getattr(args[1], method)(args[0])
            if function is Tensor.matmul and not operators_are_mended():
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

    shape = property(lambda self: torch.Size(self.contents.jet.shape))
    dtype = property(lambda self: self.contents.jet.dtype)
    device = property(lambda self: self.contents.jet.device)
    ndim = property(lambda self: len(self.contents.jet.shape))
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
        return math.prod(self.contents.jet.shape)

    def is_contiguous(self, **options: Any) -> bool:
        layout = self.contents.layout()
        return layout is not None and layout.is_contiguous(**options)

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
        _call("with_item_", with_item, (self, index, item), {})

    def __pos__(self) -> CarriedValue:
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return iter(_call("unbind", torch.unbind, (self,), {}))

    def __repr__(self) -> str:
        return f"CarriedValue(shape={tuple(self.shape)}, dtype={self.dtype})"

    def current(self) -> Jet:
        if self.fault is not None:
            raise self.fault[0](self.fault[1])
        view, memory = self.contents, self.memory
        if view.writes_seen == memory.writes and not memory.detached:
            return view.jet
        with torch.set_grad_enabled(self.owner.records):
            return memory.read(view)


def _call(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    given = leaves((*args, *kwargs.values()) if kwargs else args)
    values = [x for x in given if isinstance(x, CarriedValue)]
    owner, target = values[0].owner, args[0] if args else None
    owner.admit(name, kwargs, [x.contents.jet for x in values])
    in_place = name != out_of_place(name) or kwargs.get("inplace", False)
    cannot_rebind = name == "Tensor.__setitem__" or (in_place and rule_for(name) is None)
    if cannot_rebind and not isinstance(target, CarriedValue):
        refuse_to_store(name)
    if name == "detach" or not torch.is_grad_enabled():  # Either way the model wants a constant.
        if in_place:
            refuse_to_store(f"{name} under no_grad")
        with torch.set_grad_enabled(owner.records):
            args, kwargs = mapped(_constant, args), mapped(_constant, kwargs)
        return function(*args, **kwargs)
    if name in aliasing.REBINDS:
        return _rebind(values[0], name.removeprefix("Tensor.")[:-1], args[1:], kwargs)
    if "as_strided" in name and (values[0].contents.base or not values[0].is_contiguous()):
        raise TypeError(f"{name} reads memory that a carried value lacks: clone its input first")

    args, kwargs = mapped(_jet_of, args), kwargs and mapped(_jet_of, kwargs)
    try:
        if owner.records:
            result = compute(name, function, args, kwargs)
        else:
            with torch.no_grad():
                result = compute(name, function, args, kwargs)
    except MixingError as error:
        if name not in ("sum", "mean"):
            raise
        # The model may be about to pass this to `autograd.grad`, which is then the fault to name.
        total = function(*mapped(_value_of, args), **mapped(_value_of, kwargs))
        return _faulty(owner.basis.constant(total), owner, MixingError, str(error))
    if in_place:
        return _store(name, owner, target, result)

    is_permuted = not aliasing.is_row_major(name, given) and (
        any([x.contents.is_permuted for x in values])
        or aliasing.may_permute(name, args, given, not owner.has_permuted_constants)
    )
    if isinstance(result, Jet) and name not in VIEWS and result.viewed is None:
        return CarriedValue(View(result, is_permuted), owner, Memory())
    jets, results = leaves((*args, *kwargs.values())), leaves([result])

    def wrapped(jet: Any) -> Any:
        if not isinstance(jet, Jet):
            owner.has_permuted_constants = owner.has_permuted_constants or is_permuted
            return jet
        source = aliasing.viewed_argument(name, args, kwargs, jets, jet)
        if source is None:
            return CarriedValue(View(jet, is_permuted), owner, Memory())
        base = [x for x in values if x.contents.jet is source][0]
        position = [i for i, x in enumerate(results) if x is jet][0]
        selection = aliasing.selection(name, function, args, kwargs, source, position)
        if selection is None or (name == "contiguous" and base.is_contiguous(**kwargs)):
            return base
        view = View(jet, is_permuted, base.contents, selection, base.memory.writes)
        return CarriedValue(view, owner, base.memory)

    return mapped(wrapped, result)


def _jet_of(x: Any) -> Any:
    return x.current() if isinstance(x, CarriedValue) else x


def _value_of(x: Any) -> Any:
    return x.value().detach() if isinstance(x, Jet) else x


def _constant(x: Any) -> Any:
    if not isinstance(x, CarriedValue):
        return x
    x.current()
    x.owner.has_permuted_constants = x.owner.has_permuted_constants or x.contents.is_permuted
    return x.memory.detach(x.contents)


def _faulty(jet: Jet, owner: Pass, error: type[Exception], message: str) -> CarriedValue:
    return CarriedValue(View(jet), owner, Memory(), (error, message))


def _store(name: str, owner: Pass, target: Any, result: Any) -> Any:
    """The result of a call in place."""
    if not isinstance(target, CarriedValue):
        if is_dynamo_compiling():
            refuse_to_store(name)
        owner.superseded, jet = target.detach(), result.to(target.dtype)
        return CarriedValue(View(jet, not target.is_contiguous()), owner, Memory())
    with torch.set_grad_enabled(owner.records):
        jet = result if isinstance(result, Jet) else owner.basis.constant(result)
        jet.viewed = None
        if jet.shape != tuple(target.shape):
            raise RuntimeError(
                f"{name} cannot write shape {jet.shape} over shape {tuple(target.shape)}"
            )
        target.memory.write(target.contents, jet.to(target.dtype))
    return target


def _rebind(target: CarriedValue, method: str, args: Any, kwargs: Any) -> CarriedValue:
    """Make the target stand for the result of its method."""
    result = getattr(target, method)(*args, **kwargs)
    if not isinstance(result, CarriedValue):
        view = View(target.owner.basis.constant(result), target.contents.is_permuted)
        result = CarriedValue(view, target.owner, Memory())
    target.contents, target.memory = result.contents, result.memory
    return target


def _method(function: Any, is_reversed: bool = False) -> Callable[..., Any]:
    name = name_of(function)

    def method(self: CarriedValue, *args: Any, **kwargs: Any) -> Any:
        return _call(name, function, (*args, self) if is_reversed else (self, *args), kwargs)

    return method


def _add_methods() -> None:
    """Every method of a tensor is there. One that has no rule takes the generic path."""
    special = "getitem array float dlpack dlpack_device bool int mod rmod floordiv rfloordiv"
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
    CarriedValue.__imod__ = _method(Tensor.remainder_)  # type: ignore[attr-defined]
    CarriedValue.__ifloordiv__ = _method(Tensor.floor_divide_)  # type: ignore[attr-defined]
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
    jet = x.contents.jet
    if is_ddp_output(new):
        return CarriedValue(View(jet.with_planes(new), x.contents.is_permuted), x.owner, Memory())
    message = (
        "the model has taken its value apart as a pytree, as the transforms of torch.func do. "
        "partials, laplacian and hessian cannot carry derivatives through that"
    )
    return _faulty(jet, x.owner, TypeError, message)  # The caller may never use it.


_add_methods()
declare_container(CarriedValue, _flatten, _unflatten)
