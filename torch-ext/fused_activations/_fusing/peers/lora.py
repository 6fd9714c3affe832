"""Reads what a LoRA layer of peft's would do on its next call. It does not import peft.

A class is trusted only once a trial has shown that its forward follows the switches that are read
here, and reads no others. Dynamo follows `read`, and so guards compiled code on each switch. Eager
calls have the guard that `write_guard` makes.
"""

from __future__ import annotations

import copy
from enum import Enum
from functools import partial
from typing import Any, Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core.tensors import Tensors
from ..._host.dynamo import constant
from ..._host.modules import CHILDREN, children, has_accelerate_hook, quick_tests, registry_of
from ..._quantized.four_bits import FourBits
from ..._runtime.cache import Cache
from ..bind.source import Source
from ..trace.facts import is_torchs
from ..trace.symbols import Unproven
from . import linears, trials
from .linears import four_bit_linear, interception, is_bitsandbytes, plain_linear

_CASTS = "cast_input_dtype_enabled"


class Adapter(NamedTuple):
    """It adds `F.linear(F.linear(dropout(x), lora_A), lora_B, bias) * scaling`."""

    name: str
    scaling: float
    dropout: float
    is_biased: bool
    # Whether x is first converted to the adapter's dtype. On a GPU, that changes dropout's mask.
    casts: bool
    casts_under_autocast: bool


class Layer(NamedTuple):
    """The state of a projection. It holds no tensor."""

    base: int  # How many tensors its linear layer has, or 0 if that has to be called.
    adapters: tuple[Adapter, ...] = ()
    is_quantized: bool = False  # Whether that layer is bitsandbytes',
    format: FourBits | None = None  # and how we decode its weight, if we do.


class Site(Enum):
    """Where layers are read."""

    INPUT = 0  # Before an MLP. None of its base layers may be called, other than bitsandbytes'.
    PROJECTIONS = 1  # Before its activation. The down layer's base is called unless it is plain.
    LAYER = 2  # Within a LoRA layer's own call, so the hooks on that layer do run.


def is_lora_layer(kind: type) -> bool:
    return "lora_A" in getattr(kind, "adapter_layer_names", ())


def adapts_a_linear_layer(module: Any) -> bool:
    """peft also has LoRA for embeddings and convolutions, and for a module's bare parameters."""
    if not is_lora_layer(type(module)) or hasattr(module, "parameter_name"):
        return False
    return any(isinstance(A, nn.Linear) for A in module.lora_A.children())


def _base_of(layer: Any) -> Any:
    return children(layer).get("base_layer") if is_lora_layer(type(layer)) else layer


def is_quantized(layer: nn.Module) -> bool:
    return is_bitsandbytes(_base_of(layer), like_input(layer))


def read(layers: tuple[Any, ...], x: Any, site: Site) -> tuple[tuple[Layer, ...], Tensors]:
    """The state of each projection for the input x, and their tensors, or else nothing.

    A projection is given as a LoRA layer, as a linear layer, or as the weight and any bias of a
    plain one. The tensors are those of all the base layers, and then each adapter's lora_A, lora_B
    and any bias.
    """
    if not isinstance(x, Tensor):
        return (), ()
    states, bases, adapters = [], (), ()  # type: list[Layer], Tensors, Tensors
    for layer in layers:
        if type(layer) is tuple:
            states.append(Layer(len(layer)))
            bases += layer
            continue
        module = _base_of(layer)
        format, base, is_bnb = None, plain_linear(module, x), is_bitsandbytes(module, x)
        if is_bnb and site is not Site.PROJECTIONS:
            format, base = four_bit_linear(module, x)
        if site is Site.INPUT and not (base or (is_bnb and module is not layer)):
            return (), ()
        found = ((), ()) if module is layer else _adapters_of(layer, x, site)
        if isinstance(found, str):
            return (), ()
        states.append(Layer(len(base), found[0], is_bnb, format))
        bases, adapters = bases + base, adapters + found[1]
    return tuple(states), bases + adapters


def _adapters_of(layer: Any, x: Tensor, site: Site) -> tuple[tuple[Adapter, ...], Tensors] | str:
    """Those whose terms it adds to its base layer's result, or why it must be called."""
    obstacle, methods, always_casts = _trial_of(type(layer), type(layer).forward)
    if obstacle:
        return obstacle
    if site is not Site.LAYER and (found := interception(layer, x)):
        return f"it has {found}"
    for name in methods:
        if name in layer.__dict__:
            return f"its {name} has been replaced"
    if layer.disable_adapters or layer.merged:
        return "it is about to unmerge" if layer.disable_adapters and layer.merged else ((), ())
    casts = getattr(layer, _CASTS, True)
    adapters, tensors, parts = [], (), children(layer)  # type: list[Adapter], Tensors, Any
    for name in layer.active_adapters:
        if name not in children(parts["lora_A"]):
            continue
        if name in getattr(layer, "lora_variant", ()) or getattr(layer, "use_dora", {}).get(name):
            return "it has DoRA or another variant of LoRA"
        A, B = [plain_linear(children(parts[key])[name], x) for key in ("lora_A", "lora_B")]
        dropout = _probability(children(parts["lora_dropout"])[name], x)
        scaling = layer.scaling[name]
        if len(A) != 1 or not B or dropout is None or type(scaling) not in (int, float):
            found = interception(children(parts["lora_A"])[name], x)
            problem = f"has {found}" if found else "is not two plain linear layers after dropout"
            return f"an adapter of it {problem}"
        adapters.append(Adapter(name, scaling, dropout, len(B) == 2, casts, casts and always_casts))
        tensors += A + B
    return tuple(adapters), tensors


def write_guard(
    layers: tuple[Any, ...], x: Tensor, site: Site, states: tuple[Layer, ...]
) -> Callable[..., Any]:
    """A flat function of x and the layers. It gives the tensors if `read` finds the same states.

    It returns False otherwise. It must test all that `read` and `_adapters_of` look at.
    """
    source, bases, adapters = Source(None, []), [], []  # type: Source, list[str], list[str]
    name, require = source.constant, source.require
    require(f"{name(F)}.linear is {name(F.linear)} and {name(F)}.dropout is {name(F.dropout)}")

    def equal(expression: str, value: Any) -> None:
        require(f"type(v := {expression}) is {name(type(value))} and v == {name(copy.copy(value))}")

    def bare(path: str, module: nn.Module, is_running: bool = False) -> tuple[str, str]:
        """The variables for the module and for its `__dict__`."""
        own, state, kind = f"m{len(source.lines)}", f"d{len(source.lines)}", type(module)
        source.lines += [f"{own} = {path}", f"{state} = {own}.__dict__"]
        unpatched, is_unhooked = quick_tests(module, state, name)
        if has_accelerate_hook(module):
            is_unhooked = f"not {name(interception)}({own}, x)"
        require(f"{name(kind)}.forward is {name(kind.forward)} and {unpatched}")
        require(f"type({own}) is {name(kind)} and {is_running or is_unhooked}")
        return own, state

    def linear(path: str, module: nn.Module) -> list[str]:
        own, state = bare(path, module)
        for key in "weight", "bias":
            registry = registry_of(module, key)
            found = f"{state}[{registry!r}][{key!r}]" if registry else f"{own}.{key}"
            require(f"type({own}{key} := {found}) is {name(type(getattr(module, key)))}")
            require(f"{key!r} not in {state}" if registry else "True")
        return [own + key for key in ("weight", "bias")][: len(plain_linear(module, x))]

    def base_layer(path: str, module: nn.Module, state: Layer) -> list[str]:
        if state.is_quantized:
            own, _ = bare(path, module)
            if site is not Site.PROJECTIONS:
                source.lines.append(f"format, {own}tensors = {name(four_bit_linear)}({own}, x)")
                require(f"format == {name(state.format)} and len({own}tensors) == {state.base}")
            return [f"*{own}tensors"] if state.base else []
        if state.base:
            return linear(path, module)
        require(f"not ({name(plain_linear)}({path}, x) or {name(is_bitsandbytes)}({path}, x))")
        return []

    require(f"isinstance(x, {name(Tensor)})")
    for i, (layer, known) in enumerate(zip(layers, states)):
        if type(layer) is tuple or not is_lora_layer(type(layer)):
            is_read = type(layer) is not tuple
            bases += base_layer(f"layer{i}", layer, known) if is_read else [f"*layer{i}"]
            continue
        (own, state), kind = bare(f"layer{i}", layer, site is Site.LAYER), type(layer)
        child = f"{state}[{CHILDREN!r}][{{!r}}]".format
        for method in _trial_of(kind, kind.forward)[1]:
            require(f"{name(kind)}.{method} is {name(getattr(kind, method))}")
            require(f"{method!r} not in {state}")
        bases += base_layer(child("base_layer"), layer.base_layer, known)
        equal(f"({own}.disable_adapters, {own}.merged)", (layer.disable_adapters, layer.merged))
        if layer.disable_adapters or layer.merged:
            continue
        equal(f"getattr({own}, {_CASTS!r}, True)", getattr(layer, _CASTS, True))
        equal(f"{own}.active_adapters", layer.active_adapters)
        for key in layer.active_adapters:
            part = f"{{}}.{CHILDREN}[{key!r}]".format
            if key not in [adapter.name for adapter in known.adapters]:
                require(f"{key!r} not in {child('lora_A')}")
                continue
            require(f"{key!r} not in getattr({own}, 'lora_variant', ())")
            require(f"not getattr({own}, 'use_dora', {{}}).get({key!r})")
            equal(f"{own}.scaling[{key!r}]", layer.scaling[key])
            adapters += linear(part(child("lora_A")), layer.lora_A[key])
            adapters += linear(part(child("lora_B")), layer.lora_B[key])
            d, _ = bare(part(child("lora_dropout")), dropout := layer.lora_dropout[key])
            if hasattr(dropout, "p"):
                equal(f"({d}.p, {d}.training, {d}.inplace)", (dropout.p, dropout.training, False))
    signature = f"gather(x, {''.join([f'layer{i}, ' for i in range(len(layers))])}recording=True)"
    return source.guard(signature, f"({''.join([f'{each}, ' for each in bases + adapters])})")


def why_it_is_called(layer: Any, site: Site) -> str:
    """Why it has to be called, or at `Site.INPUT` why its base has to be, or else ""."""
    x, base = like_input(layer), _base_of(layer)
    found = () if base is layer else _adapters_of(layer, x, site)
    if isinstance(found, str):
        return found
    return why_its_base_is_called(layer) if site is Site.INPUT else ""


def why_its_base_is_called(layer: nn.Module) -> str:
    base = _base_of(layer)
    why = linears.why_it_is_called(base, like_input(layer))
    return why and f"{'it' if base is layer else 'its base layer'} {why}"


def like_input(layer: nn.Module) -> Tensor:
    """A report has no input at hand, and assumes one on the device of the layer's parameters."""
    return torch.empty(0, device=next(layer.parameters(), torch.empty(0)).device)


# These are None if they had been patched before we were imported.
_DROPOUT, _DROPOUT_FORWARD, _IDENTITY_FORWARD = [
    function if is_torchs(function) else None
    for function in (F.dropout, nn.Dropout.forward, nn.Identity.forward)
]


def _probability(dropout: Any, x: Tensor) -> float | None:
    forward = not interception(dropout, x) and type(dropout).forward
    if forward is _IDENTITY_FORWARD:
        return 0.0
    if forward is not _DROPOUT_FORWARD or F.dropout is not _DROPOUT or dropout.inplace:
        return None
    return None if not 0 <= dropout.p < 1 else dropout.p if dropout.training else 0.0


class _Verdict(NamedTuple):
    obstacle: str
    methods: trials.Methods
    always_casts: bool  # Whether it converts x to the adapter's dtype under autocast too.


_verdicts: Cache[_Verdict] = Cache(256)


@constant
def _trial_of(kind: type, forward: object) -> tuple[str, tuple[str, ...], bool]:
    """The class's verdict, with only its other methods' names. Dynamo guards on `forward`."""
    verdict = _verdicts.get(kind)
    if not (verdict and trials.has_methods(kind, verdict.methods)):
        reads = {"forward"}
        outcome = trials.run(partial(_try, kind, reads))
        obstacle = outcome if isinstance(outcome, str) else ""
        verdict = _Verdict(obstacle, trials.methods_among(kind, reads - _STATE), outcome is True)
        _verdicts.put(kind, verdict)
    names = tuple([name for name, _ in verdict.methods if name != "forward"])
    return verdict.obstacle, names, verdict.always_casts


_STATE = {"base_layer", "lora_A", "lora_B", "lora_dropout", "scaling", "lora_variant", "use_dora"}
_STATE |= {"active_adapters", "disable_adapters", "merged", "cast_input_dtype_enabled"}


def _try(kind: type, reads: set[str]) -> bool:
    """Raise unless it is plain LoRA. Return whether it always converts x for its dropout."""
    draw, names, dtypes = trials.Numbers(), ("first", "second", "idle"), []

    def linear(rows: int, columns: int, bias: bool) -> nn.Module:
        layer = trials.unhooked(nn.Linear(columns, rows, bias=False, device="meta"))
        layer.weight = nn.Parameter(draw(rows, columns))
        layer.bias = nn.Parameter(draw(rows)) if bias else None  # type: ignore[assignment]
        return layer

    def dropout(factors: Tensor, x: Tensor) -> Tensor:
        dtypes.append(x.dtype)
        return x * factors

    x, base = draw.tokens(15, 6), linear(5, 6, True)
    state: dict[str, Any] = {
        "base_layer": lambda x: base(x.float()).abs(),  # It must be called, whatever it is.
        "lora_A": nn.ModuleDict({name: linear(3, 6, False) for name in names}),
        "lora_B": nn.ModuleDict({name: linear(5, 3, True) for name in names}),
        "lora_dropout": {name: partial(dropout, draw(15, 6).detach()) for name in names},
        "scaling": dict(zip(names, (0.75, 3, 2))),
        "lora_variant": {},
        "use_dora": dict.fromkeys(names, False),
        "active_adapters": ["second", "absent", "first"],
        "cast_input_dtype_enabled": True,
    }
    weights = [state[key][name].weight for key in ("lora_A", "lora_B") for name in names]
    for disabled, merged in (True, False), (False, True), (False, False):
        layer = trials.stand_in(
            kind, {**state, "disable_adapters": disabled, "merged": merged}, reads
        )
        expected = state["base_layer"](x)
        for name in () if disabled or merged else names[:2]:
            xA = state["lora_A"][name](state["lora_dropout"][name](x))
            expected = expected + state["lora_B"][name](xA) * state["scaling"][name]
        trials.compare(layer.forward(x), expected, (x, *weights))
    if unknown := reads - _STATE - {name for name, _ in trials.methods_among(kind, reads)}:
        raise Unproven(f"reads {min(unknown)}, which plain LoRA does not have")
    torch.set_autocast_enabled("cuda", True)  # This lasts as long as the trial's thread.
    layer.forward(x.half())
    return dtypes[-1] is torch.float32
