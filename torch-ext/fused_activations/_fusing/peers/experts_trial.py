"""Finds out whether a module's forward computes our experts, by trying it on narrow experts."""

from __future__ import annotations

import inspect
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..._core.spec import Spec
from ..._core.tensors import Tensors
from ..._host.distributed import are_dtensors
from ..._runtime.cache import Cache
from ..trace.facts import LITERALS, MISSING
from ..trace.methods import GATE, activation_of, implementation_of
from ..trace.symbols import Unproven
from . import trials
from .linears import four_bit_stack

IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm", "auto")

_OUR_METHODS = frozenset((GATE, "forward"))  # A fused module has its own versions of these.
_SETTINGS, _CODE = (*LITERALS, type(None)), (FunctionType, BuiltinFunctionType, partial)

Values = tuple[tuple[str, Any], ...]  # The names of attributes, and the value of each.


class Interface(NamedTuple):
    """How the experts take their inputs, and how they hold their weights."""

    names: tuple[str, str]  # The up and the down projection's. A bias has "_bias" after that.
    is_transposed: bool  # Whether each expert's weights are [inputs, outputs].
    is_biased: bool
    # Whether they take no choices, but equally many rows for one expert after another. Llama 4's
    # router gives every token to every expert, as zeros where that is not chosen.
    takes_blocks: bool


def interface_of(module: nn.Module) -> Interface:
    names = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"
    takes_blocks = not hasattr(type(module), GATE)
    is_transposed = bool(getattr(module, "is_transposed", takes_blocks))
    return Interface(names, is_transposed, bool(getattr(module, "has_bias", False)), takes_blocks)


def choices_in_blocks(x: Tensor, experts: int) -> Tensors:
    """The index and the routing weights for experts that take blocks. Zero rows are skipped.

    The trial confirms that such a row has no result, and that no gradient passes through it.
    """
    owners = torch.arange(experts, device=x.device)[:, None, None]
    index = torch.where(x.unflatten(0, (experts, -1)).any(2, keepdim=True), owners, -1)
    return index.flatten(0, 1), x.new_ones(x.shape[0], 1)


class Verdict(NamedTuple):
    """What the trials showed, and all that they depended on."""

    spec: Spec
    interface: Interface
    obstacles: dict[str, str]  # For each implementation, why it is not trusted, or "".
    methods: trials.Methods
    settings: Values
    config: Values
    registry: Any  # The mapping in which the forward looks up an implementation,
    functions: dict[str, Any]  # and what that held.

    def holds(self, module: nn.Module, spec: Spec) -> bool:
        name = implementation_of(module)
        if name in self.functions and self.registry.get(name) is not self.functions[name]:
            return False
        for name, _ in self.methods:
            if name in module.__dict__ and name not in _OUR_METHODS:
                return False
        return (
            spec == self.spec
            and trials.has_methods(type(module), self.methods)
            and _has(module, self.settings)
            and _has(getattr(module, "config", None), self.config)
        )

    def obstacle(self, module: nn.Module) -> str:
        name = implementation_of(module)
        return self.obstacles.get(name, f"it runs the {name} implementation")


def _has(owner: object, values: Values) -> bool:
    for name, value in values:
        found = getattr(owner, name, MISSING)
        if type(found) is not type(value) or (value is not MISSING and found != value):
            return False
    return True


_MOST_VERDICTS = 16  # A trial can take a second, so a class whose settings never rest is given up.
_verdicts: Cache[list[Verdict]] = Cache(256)  # The layers of a model share theirs.


def verdict_for(module: nn.Module, spec: Spec, traced: frozenset[str]) -> Verdict:
    """`traced` names the attributes that the gate reads, whose work is a part of the spec."""
    kind, shape = type_before_parametrizations(module), _down_shape(module)
    key = (kind, spec, traced, shape)
    known = _verdicts.get(key) or _verdicts.put(key, [])
    for verdict in known:
        if verdict.holds(module, spec):
            return verdict
    if len(known) < _MOST_VERDICTS:
        known.append(_judge(module, kind, spec, traced, shape))
    else:
        reasons = dict.fromkeys(IMPLEMENTATIONS, "something that its forward reads keeps changing")
        known.append(Verdict(spec, interface_of(module), reasons, (), (), (), {}, {}))
    return known[-1]


def _judge(
    module: nn.Module, kind: type, spec: Spec, traced: frozenset[str], down_shape: tuple[int, ...]
) -> Verdict:
    """Try each implementation, and sort what they read into what to watch and what to refuse.

    The stand-in gets no function or child but the gate's, which tracing has shown to have no side
    effect. Any other could lead back to the real module, as a wrapper of its forward does.
    """
    settings = {name: value for name, value in vars(module).items() if _is_setting(value)}
    given = settings | {k: v for k, v in vars(module).items() if k in traced and type(v) in _CODE}
    given |= {k: trials.unhooked(child) for k, child in module.named_children() if k in traced}
    reads = {"forward", "has_bias", "has_gate", "is_transposed", "num_experts"}
    config, interface = _Config(module), interface_of(module)
    obstacles = {
        name: trials.run(partial(_try, kind, given, config, name, interface, down_shape, reads))
        for name in IMPLEMENTATIONS
    }
    replaced = set(vars(module)) - _OUR_METHODS
    methods = trials.methods_among(kind, reads - replaced)
    explained = {*interface.names, "config", *(given.keys() - settings.keys()), *dict(methods)}
    explained |= {f"{name}_bias" for name in interface.names if interface.is_biased}
    own = {name: getattr(module, name, MISSING) for name in sorted(reads - explained)}
    if unknown := [name for name, value in (own | config.read).items() if not _is_setting(value)]:
        obstacles = dict.fromkeys(obstacles, f"its forward uses {unknown[0]}, which we do not know")
    cells = inspect.getclosurevars(inspect.getattr_static(kind, "forward")).nonlocals
    registry = cells.get("experts_interface", {})
    functions = {name: registry[name] for name in IMPLEMENTATIONS if name in registry}
    return Verdict(
        spec,
        interface,
        obstacles,
        methods,
        _watched(own),
        _watched(config.read),
        registry,
        functions,
    )


def _watched(values: dict[str, Any]) -> Values:
    return tuple([(name, value) for name, value in values.items() if _is_setting(value)])


def _is_setting(value: object) -> bool:
    return value is MISSING or isinstance(value, _SETTINGS)


def _down_shape(module: Any) -> tuple[int, ...]:
    """That of the down projection during a call. Between calls it may be sharded, or empty."""
    if format := four_bit_stack(module, "down_proj")[0]:
        return format.shape
    weight = getattr(module, "down_proj", None)
    shape = tuple(getattr(weight, "ds_shape", getattr(weight, "shape", ())))  # This is ZeRO-3's.
    is_sharded = are_dtensors([weight]) and hasattr(module, "num_experts")
    return (module.num_experts, *shape[1:]) if is_sharded else shape


class _Config:
    """Stands for the module's config, and notes what is read from it."""

    def __init__(self, module: nn.Module) -> None:
        self.real, self.implementation = getattr(module, "config", None), ""
        self.read: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name == "_experts_implementation":
            return self.implementation
        self.read[name] = value = getattr(self.real, name, MISSING)
        if not _is_setting(value):
            raise Unproven(f"uses config.{name}")
        return getattr(self.real, name)


def _try(
    kind: type,
    given: dict[str, Any],
    config: _Config,
    implementation: str,
    interface: Interface,
    down_shape: tuple[int, ...],
    reads: set[str],
) -> str:
    """Raise, or return no obstacle. The stand-in has all the module's experts, and each is used.

    The formula here uses the module's own activation, which tracing has shown to compute the spec.
    """
    if len(down_shape) != 3 or given.get("num_experts", down_shape[0]) != down_shape[0]:
        raise Unproven("does not have one up and one down projection for each expert")
    (names, transposed, is_biased, takes_blocks), experts = interface, down_shape[0]
    hidden, width = down_shape[:0:-1] if transposed else down_shape[1:]
    narrower = {hidden: 24, width: 16, 2 * width: 32} if min(hidden, width) > 64 else {}
    hidden, width = narrower.get(hidden, hidden), narrower.get(width, width)
    sizes = {
        k: narrower.get(v, v) for k, v in given.items() if type(v) is int and "experts" not in k
    }

    draw, packed = trials.Numbers(), width * (2 if given.get("has_gate", True) else 1)
    parameters = {}
    for name, shape in zip(names, [(packed, hidden), (hidden, width)]):
        parameters[name] = draw(experts, *(shape[::-1] if transposed else shape))
        if is_biased:
            parameters[f"{name}_bias"] = draw(experts, shape[0])
    config.implementation = implementation
    module = trials.stand_in(kind, given | sizes | parameters | {"config": config}, reads)

    inputs: Tensors
    if takes_blocks:
        x = draw.tokens(16 * experts, hidden)
        x.detach()[::4] = 0
        (index, weights), inputs = choices_in_blocks(x, experts), (x,)
        weights = weights * (index >= 0)
    else:
        tokens = max(experts, 15)
        x, weights = draw.tokens(tokens, hidden), draw(tokens, 2)
        index = (torch.arange(tokens)[:, None] + torch.arange(2)) % experts
        inputs = x, index.clone(), weights

    def project(name: str, rows: Tensor) -> Tensor:
        stack, bias = parameters[name][index], parameters.get(f"{name}_bias")
        result = torch.einsum("tkoi,tki->tko", stack.mT if transposed else stack, rows)
        return result if bias is None else result + bias[index]

    projection = project(names[0], x[:, None].expand(-1, index.shape[1], -1))
    activated = activation_of(module)(module, projection.flatten(0, 1)).view(*index.shape, width)
    expected = (project(names[1], activated) * weights.unsqueeze(2)).sum(1)
    sources = (*inputs[::2], *parameters.values())
    trials.compare(module.forward(*inputs), expected, sources)
    return ""
