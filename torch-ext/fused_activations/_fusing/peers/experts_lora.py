"""Runs peft's LoRA on experts in low rank. It does not import peft.

For `target_parameters`, peft puts the experts inside one wrapper for each parameter. During its
call a wrapper adds its adapters to the whole weight. Ours reads the wrappers beneath it instead,
and hands all their adapters to the experts' operation. As in lora.py, a wrapper's class is trusted
only after a trial.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._core.tensors import Tensors
from ..._host.checkpointing import repeatable
from ..._host.dynamo import constant
from ..._host.modules import GLOBAL_HOOKS, children, instance_method
from ..._mlp.adapters import JOIN
from ..._runtime.cache import Cache
from ..attachment import attach, attachment_of
from ..bind.recognition import FusingOptions
from ..bind.runner import Runner
from ..trace.methods import is_experts
from ..trace.symbols import Unproven
from . import lora, trials
from .experts import Adapter, ExpertsRunner, factors_for
from .experts_trial import interface_of
from .linears import interception

_SWAPPED = "_did_swap_in_out_features"


def is_wrapper(module: nn.Module) -> bool:
    return "parameter_name" in module.__dict__ and lora.is_lora_layer(type(module))


def _chain(wrapper: Any) -> list[Any]:
    """It and the wrappers beneath it, and then the module that they adapt."""
    chain = [wrapper]
    while is_wrapper(chain[-1]):
        chain.append(children(chain[-1])["base_layer"])
    return chain


def _fused_experts(module: nn.Module) -> Any:
    """Its attachment, if it is a layer of experts that `fuse` has been applied to."""
    attachment = attachment_of(module)
    is_fused = attachment is not None and isinstance(attachment.forward_runner, ExpertsRunner)
    return attachment if is_fused else None


class _State(NamedTuple):
    obstacle: str
    merged: tuple[bool, ...]
    adapters: tuple[Adapter, ...] = ()
    matrices: Tensors = ()


_NOT_OURS = _State("the call is not ours to take", ())


def _read(chain: list[Any], x: Tensor) -> _State:
    """What a call of the first wrapper would add to the weights, or why it must be called."""
    adapters, matrices = (), ()  # type: tuple[Adapter, ...], Tensors
    merged, names = tuple([wrapper.merged for wrapper in chain[:-1]]), interface_of(chain[-1]).names
    for wrapper, inner, is_merged in zip(chain, chain[1:], merged):
        state, parts = wrapper.__dict__, children(wrapper)
        parameter, count = state["parameter_name"], state["num_experts"]
        is_swapped, is_disabled = state.get(_SWAPPED, False), wrapper.disable_adapters
        if parameter not in names or count < 2:
            return _State(f"{parameter} is not the weight of several experts", merged)
        obstacle, methods = _trial_of(type(wrapper), type(wrapper).forward, is_swapped)
        for name in methods:
            obstacle = f"its {name} has been replaced" if name in state else obstacle
        if found := interception(inner, x):
            obstacle = f"a module inside it has {found}"
        if obstacle or (is_disabled and is_merged):
            return _State(obstacle or "it is about to unmerge", merged)
        lora_A, lora_B = children(parts["lora_A"]), children(parts["lora_B"])
        for name in () if is_disabled or is_merged else wrapper.active_adapters:
            if name in lora_A:
                if type(scaling := wrapper.scaling[name]) not in (int, float):
                    return _State("its scaling is not a number", merged)
                adapters += (Adapter(parameter, name, scaling, count, is_swapped),)
                matrices += (lora_A[name].weight, lora_B[name].weight)
    return _State("", merged, adapters, matrices)


class WrapperRunner:
    def call(self, wrapper: nn.Module, runner: Runner, args: Any, kwargs: Any) -> Tensor:
        out = None if runner.stopped or kwargs or not args else self._attempt(_chain(wrapper), args)
        return type(wrapper).forward(wrapper, *args, **kwargs) if out is None else out

    def _attempt(self, chain: list[Any], inputs: Tensors) -> Tensor | None:
        attachment, now = _fused_experts(chain[-1]), _NOT_OURS
        if attachment is None:
            return None
        is_ours = attachment.is_in_place() and attachment.is_in_place("forward")
        if is_ours and isinstance(inputs[0], Tensor) and not any(GLOBAL_HOOKS):
            now = _read(chain, inputs[0])
        # A hook or an adapter may have come or gone since a checkpoint's forward.
        state, out = repeatable(self, now), None
        if not state.obstacle:
            matrices = now.matrices if now.adapters == state.adapters else state.matrices
            out = attachment.forward_runner.attempt(
                chain[-1], attachment.runner, inputs, state.adapters, matrices
            )
        if not is_dynamo_compiling():
            attachment.forward_runner.ran_lora = out is not None
            if out is not None and out.grad_fn is not None:
                out.grad_fn.register_prehook(partial(_check_unchanged, chain[:-1], state.merged))
        return out


def _check_unchanged(wrappers: list[Any], merged: tuple[bool, ...], grads: Any) -> None:
    """Backward reads the experts' own weights, and peft merges into those unseen by autograd."""
    if tuple([wrapper.merged for wrapper in wrappers]) != merged:
        raise RuntimeError("LoRA on experts has been merged or unmerged since its forward")


def fuse_wrapper(wrapper: nn.Module) -> None:
    is_free = attachment_of(wrapper) is not None or instance_method(wrapper, "forward") is None
    if is_free and is_experts(_chain(wrapper)[-1]):
        attach(wrapper, "forward", Runner(FusingOptions()), WrapperRunner())


class _Watcher:
    """Precedes the forward of the experts' parent, and fuses wrappers that peft has added since.

    A wrapper merges its weight before it calls the experts, so they would learn of it too late.
    """

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def call(self, parent: nn.Module, runner: Runner, args: Any, kwargs: Any) -> Any:
        for wrapper in () if is_compiling() or runner.stopped else self.new_wrappers(parent):
            fuse_wrapper(wrapper)
        return type(parent).forward(parent, *args, **kwargs)

    def new_wrappers(self, parent: nn.Module) -> list[nn.Module]:
        found = []
        for child in map(children(parent).get, self._names):
            if child is not None and is_wrapper(child) and attachment_of(child) is None:
                *wrappers, base = _chain(child)
                found += wrappers if _fused_experts(base) else []
        return found


def watch_for_wrappers(parent: nn.Module) -> None:
    """This does nothing unless it has fused experts as children, and runs its class's forward."""
    names = [name for name, child in parent.named_children() if _fused_experts(child)]
    is_free = attachment_of(parent) is None and instance_method(parent, "forward") is None
    if names and is_free and not is_wrapper(parent):
        attach(parent, "forward", Runner(FusingOptions()), _Watcher(names))


def awaited_wrappers(parent: nn.Module) -> list[nn.Module] | None:
    """Those that its next call will fuse, or None if it does not watch for any."""
    attachment = attachment_of(parent)
    if attachment is None or not isinstance(attachment.forward_runner, _Watcher):
        return None
    return attachment.forward_runner.new_wrappers(parent) if attachment.is_in_place() else []


def obstacle(wrapper: nn.Module) -> str:
    """Why its own forward must run, whether or not the experts are fused, or else ""."""
    chain = _chain(wrapper)
    if not is_experts(chain[-1]):
        return "it adapts a parameter that does not belong to experts"
    return _read(chain, lora.like_input(wrapper)).obstacle


def details(wrapper: Any) -> str:
    if _fused_experts(_chain(wrapper)[-1]).forward_runner.ran_lora is False:
        return "its last call ran the original forward, which its adapters or its input needed"
    return f"its LoRA on {wrapper.parameter_name}, in low rank, within the experts' operation"


_verdicts: Cache[tuple[str, trials.Methods]] = Cache(256)

_STATE = {"base_layer", "parameter_name", "num_experts", "lora_A", "lora_B", "scaling", _SWAPPED}
_STATE |= {"active_adapters", "disable_adapters", "merged"}


@constant
def _trial_of(kind: type, forward: object, is_swapped: bool) -> tuple[str, tuple[str, ...]]:
    """Any obstacle, and the names of the other methods that it uses. Dynamo guards on `forward`."""
    verdict = _verdicts.get((kind, is_swapped))
    if not (verdict and trials.has_methods(kind, verdict[1])):
        reads = {"forward"}
        outcome = trials.run(partial(_try, kind, is_swapped, reads))
        verdict = outcome, trials.methods_among(kind, reads - _STATE)
        _verdicts.put((kind, is_swapped), verdict)
    return verdict[0], tuple([name for name, _ in verdict[1] if name != "forward"])


class _Weight(nn.Module):
    """It stands for the experts, and gives the weight that they would use."""

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * x  # type: ignore[operator]


def _try(kind: type, is_swapped: bool, reads: set[str]) -> str:
    """Raise unless it adds to the weight just what our factors do. All the sizes differ."""
    draw, ranks, shape = trials.Numbers(), {"first": 2, "second": 4, "idle": 1}, (3, 5, 7)
    outputs, inputs = shape[1:] if is_swapped else shape[:0:-1]

    def holding(*sizes: int) -> Any:
        module = _Weight()
        module.weight = nn.Parameter(draw(*sizes))
        return module

    state: dict[str, Any] = {
        "parameter_name": "weight",
        "num_experts": shape[0],
        "lora_A": nn.ModuleDict({k: holding(3 * rank, inputs) for k, rank in ranks.items()}),
        "lora_B": nn.ModuleDict({k: holding(outputs, 3 * rank) for k, rank in ranks.items()}),
        "scaling": dict(zip(ranks, (0.75, 3, 2))),
        _SWAPPED: is_swapped,
    }
    matrices = tuple([state[key][name].weight for name in ranks for key in ("lora_A", "lora_B")])
    cases = [(True, False, 2), (False, True, 2), (False, False, 1), (False, False, 2)]
    # torch caches a parametrised weight by its module's id, so all of these must stay alive.
    for base, (disabled, merged, count) in [(holding(*shape), case) for case in cases]:
        names, x = [*ranks][:count], draw(*shape)
        switches = {"disable_adapters": disabled, "merged": merged, "base_layer": base}
        switches["active_adapters"] = ["absent", *names]
        actual, weight = trials.stand_in(kind, state | switches, reads).forward(x), base.weight
        adapters = [
            (2 * i, Adapter("", name, state["scaling"][name], shape[0], is_swapped))
            for i, name in enumerate(names)
        ]
        factors: Any = factors_for(shape, adapters, matrices, torch.float32)
        delta = 0 if disabled or merged else torch.bmm(*JOIN.expression(factors, matrices))
        trials.compare(actual, (weight + delta) * x, (x, weight, *matrices))
    if unknown := reads - _STATE - {name for name, _ in trials.methods_among(kind, reads)}:
        raise Unproven(f"reads {min(unknown)}, which plain LoRA does not have")
    return ""
