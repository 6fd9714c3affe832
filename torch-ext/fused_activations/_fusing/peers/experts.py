"""Runs our operation in place of the forward of transformers' experts.

The activation is traced. The forward has loops and depends on data, so it is tried out instead (see
experts_trial.py). If it is not trusted, only the gate is fused.
"""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from ..._core import checks
from ..._core.tensors import (
    Run,
    Tensors,
    are_plain,
    as_dtype,
    autocast_dtype,
    linear_dtype,
    without_autocast,
)
from ..._experts.passes import WHOLE_EXPERTS
from ..._experts.settings import INDEX, UP, WEIGHTS, Experts, X, lay_out, misfit
from ..._host.checkpointing import repeatable
from ..._host.modules import CHILDREN
from ..._mlp.adapters import Copies, Joined, Part
from ..._mlp.settings import Keep
from ..._quantized.four_bits import FourBits
from ..._runtime.backends import runs_triton
from ..._runtime.binding import Binder
from ..._runtime.modes import EAGER, Mode, describe
from ..bind.program import Program
from ..bind.routes import Call
from ..bind.runner import Runner
from ..trace.methods import activation_of, implementation_of
from .experts_trial import Interface, Verdict, choices_in_blocks, interface_of, verdict_for
from .linears import four_bit_stack


class Adapter(NamedTuple):
    """It adds `scaling · left @ right` to each expert's weight, as that is stored.

    Those factors are peft's lora_B and lora_A if it `is_swapped`, and else the transposes of its
    lora_A and lora_B.
    """

    parameter: str
    name: str
    scaling: float
    experts: int
    is_swapped: bool


class _Request(NamedTuple):
    call: Call
    implementation: str
    interface: Interface
    formats: tuple[FourBits | None, FourBits | None]
    adapters: tuple[Adapter, ...]


class ExpertsRunner:
    """Holds the last verdict for a module. Dynamo cannot run a trial, and so uses that one.

    Attributes:
        ran_whole: What the last call did, if the verdict allowed either.
        ran_lora: Whether the last call through peft's wrappers took their adapters.
    """

    def __init__(self, verdict: Verdict | None) -> None:
        self.verdict = verdict
        self.ran_whole: bool | None = None
        self.ran_lora: bool | None = None
        self._binder = Binder(_choose)

    def call(self, module: nn.Module, activation: Runner, args: Any, kwargs: Any) -> Tensor:
        out = None if kwargs or not args else self.attempt(module, activation, args, (), ())
        return type(module).forward(module, *args, **kwargs) if out is None else out

    def attempt(
        self,
        module: Any,
        activation: Runner,
        inputs: Tensors,
        adapters: tuple[Adapter, ...],
        matrices: Tensors,
    ) -> Tensor | None:
        """The result, or None if the module's own forward must run.

        `matrices` are each adapter's lora_A and lora_B.
        """
        run = activation.call(module, activation_of(module), inputs[0], runs=False)
        call = run.only_call() if hasattr(run, "only_call") else None
        implementation, verdict = implementation_of(module), self.verdict
        if call is not None and not (verdict is not None and verdict.holds(module, call.spec)):
            verdict = None
            if not is_dynamo_compiling():
                verdict = self.verdict = verdict_for(module, call.spec, run.read)
        state = None
        if call is not None and verdict is not None and verdict.obstacles.get(implementation) == "":
            state = call, implementation, verdict.interface
        state, route = repeatable(self, state), None
        if state is not None:
            formats, parameters = _parameters(module, state[2], inputs[0])
            if state[2].takes_blocks:
                inputs = _with_choices(inputs, formats[0] or parameters[0])
            tensors = inputs + parameters + matrices
            if len(inputs) == 3:
                route = self._binder.route(_Request(*state, formats, adapters), tensors, 3)
        if not is_dynamo_compiling():
            self.ran_whole = None if state is None else route is not None
        return None if route is None else route(tensors)[0]


def verdict(module: nn.Module, activation: Program) -> Verdict | None:
    """For a module whose activation has that program, or None if that does more than activate."""
    run: Any = activation.run
    if not hasattr(run, "only_call"):
        return None
    return verdict_for(module, run.only_call().spec, run.read)


def details(module: nn.Module, activation: Program, keep: Keep) -> str:
    run: Any = activation.run
    spec = run.only_call().spec
    projection = "the packed projection" if spec.layout else "the up projection"
    kept = {Keep.FP8: f"{projection} in FP8", Keep.INPUT: "only its input"}.get(keep, projection)
    is_quantized = any([four_bit_stack(module, name)[0] for name in interface_of(module).names])
    work = f"all the experts' {'4-bit ' * is_quantized}projections"
    return f"{'gated ' * bool(spec.layout)}{spec.activation} with {work}; keeps {kept}"


def _parameters(module: nn.Module, interface: Interface, x: Tensor) -> tuple[Any, Tensors]:
    """The formats of its weights, and its tensors in the operation's order."""
    formats, weights, biases, scales = (), (), (), ()  # type: Any, Tensors, Tensors, Tensors
    # Without Triton our decoder is slower than bitsandbytes', and pays only in what backward keeps.
    decodes = "parametrizations" in module.__dict__[CHILDREN] and not is_dynamo_compiling()
    decodes = decodes and (is_grad_enabled() or runs_triton(x.device, torch.uint8))
    for name in interface.names:
        format, stored = four_bit_stack(module, name) if decodes else (None, ())
        formats += (format,)
        weights += stored[:1] or (getattr(module, name),)
        biases += (getattr(module, f"{name}_bias"),) if interface.is_biased else ()
        scales += stored[1:]
    return formats, weights + biases + scales


def _with_choices(inputs: Tensors, weight: Any) -> Tensors:
    """Nothing, unless the one input is a matrix that divides into a block for each expert."""
    x, experts = inputs[0], weight.shape[0]
    is_matrix = len(inputs) == 1 and are_plain((x,)) and x.dim() == 2 and x.is_contiguous()
    is_served = is_matrix and x.numel() > 0 and x.shape[0] % experts == 0
    return (x, *choices_in_blocks(x, experts)) if is_served else ()


def _choose(request: _Request, tensors: Tensors, is_bound: bool) -> Run | None:
    """Our operation, or None if the module's own forward must run."""
    x, call = tensors[X], request.call
    if not are_plain(tensors) or describe((x,))[0] not in (EAGER, Mode.COMPILE):
        return None
    follows_autocast = request.implementation in ("eager", "batched_mm")
    ignores_autocast = not follows_autocast and autocast_dtype(x.device) is not None
    with without_autocast(x.device) if ignores_autocast else nullcontext():
        experts = _lay_out(request, x.device)
        if experts is None or not _are_floating(experts, tensors):
            return None
        up = experts.up.like_weight(tensors)
        dtype = linear_dtype(x.dtype, x.device) if follows_autocast else up.dtype
        examples = (as_dtype(x, dtype), *tensors[1:])
        if not call.serves(up) or misfit(experts, examples) is not None:
            return None
        joined = _joined(request, experts, tensors, dtype)
        if joined is None or _saves_more(experts, tensors):
            return None
        copied = _copied(request, experts, tensors)
        copies = Copies(X in copied and x.dtype is dtype, joined, 2 * len(request.adapters))
        run = WHOLE_EXPERTS.bind(experts, examples, is_bound, copies)
    # Turning autocast off takes the host's time, and changes nothing if all is in its dtype.
    ignores_autocast = ignores_autocast and autocast_dtype(x.device) is not dtype
    cloned = [i for i in copied if i != X]
    result = dtype if request.interface.takes_blocks else x.dtype
    return partial(_run, run, dtype, result, cloned, ignores_autocast)


def _lay_out(request: _Request, device: torch.device) -> Experts | None:
    """None if autocast would round a weight that has been rounded to 16 bits once more."""
    formats: list[FourBits | None] = []
    for format in request.formats:
        if format is not None:
            dtype = linear_dtype(format.dtype, device)
            if format.dtype not in (dtype, torch.float32):
                return None
            format = format._replace(dtype=dtype)
        formats.append(format)
    adapted = [
        any([each.parameter == name for each in request.adapters])
        for name in request.interface.names
    ]
    call, biased = request.call, [request.interface.is_biased] * 2
    return lay_out(call.spec, call.keep, biased, request.interface.is_transposed, formats, adapted)


def _are_floating(experts: Experts, tensors: Tensors) -> bool:
    """Whether all but the index are, or else are a 4-bit weight's. The weights must be stacks."""
    others = [INDEX]
    for stack in experts.up, experts.down:
        if stack.format is not None:
            others += [stack.weight, *stack.scales]
            if not stack.format.fits(tuple([tensors[i] for i in (stack.weight, *stack.scales)])):
                return False
        elif tensors[stack.weight].dim() != 3:
            return False
    return all([checks.is_floating(x) for i, x in enumerate(tensors) if i not in others])


def _joined(
    request: _Request, experts: Experts, tensors: Tensors, dtype: torch.dtype
) -> tuple[Joined, ...] | None:
    """How to make each lora_A and lora_B, or None if an adapter does not fit its weight."""
    matrices, joined = tensors[len(tensors) - 2 * len(request.adapters) :], []
    for name, stack in zip(request.interface.names, (experts.up, experts.down)):
        shape = stack.oriented(stack.like_weight(tensors)).shape
        own = [(2 * i, each) for i, each in enumerate(request.adapters) if each.parameter == name]
        if own:
            if any([x.device != tensors[X].device or x.dim() != 2 for x in matrices]):
                return None
            factors = factors_for(shape, own, matrices, dtype)
            if factors is None:
                return None
            joined += factors if stack.is_transposed else factors[::-1]
    return tuple(joined)


def factors_for(
    shape: Any, adapters: list[tuple[int, Adapter]], matrices: Tensors, dtype: torch.dtype
) -> list[Joined] | None:
    """The left and the right factor for a stored weight of that shape, or None if they do not fit.

    Each adapter comes with the index of its lora_A among the matrices. Its lora_B follows.
    """
    (count, rows, columns), lefts, rights = shape, [], []
    for first, (_, _, scaling, experts, is_swapped) in adapters:
        A, B = matrices[first], matrices[first + 1]
        rank = A.shape[0] // count
        outputs, inputs = (rows, columns) if is_swapped else (columns, rows)
        fitting = (count, (count * rank, inputs), (outputs, rank * count))
        if (experts, tuple(A.shape), tuple(B.shape)) != fitting:
            return None
        of_A, of_B = (first, A.dtype, 1.0, False), (first + 1, B.dtype, float(scaling), True)
        left, right = (of_B, of_A) if is_swapped else (of_A, of_B)
        lefts.append(Part(left[0], (rows, rank), *left[1:]))
        rights.append(Part(right[0], (rank, columns), *right[1:]))
    return [Joined(1, dtype, tuple(lefts), (count,)), Joined(0, dtype, tuple(rights), (count,))]


def _saves_more(experts: Experts, tensors: Tensors) -> bool:
    """Whether gradients are needed only after the activation. The module's code then saves less."""
    up, down = experts.up, experts.down
    if not is_grad_enabled() or up.lora_A or down.lora_A or down.format:
        return False
    is_early = any([tensors[i].requires_grad for i in (X, UP, up.bias)])
    return not is_early and any([x.requires_grad for x in tensors])


def _copied(request: _Request, experts: Experts, tensors: Tensors) -> list[int]:
    """The module's code saves only what it gathers, so a caller may write to the rest."""
    records = is_grad_enabled() and any([x.requires_grad for x in tensors])
    if request.interface.takes_blocks or not records:  # Llama 4's code saves its input itself.
        return []
    stacks, keeps_input = (experts.up, experts.down), experts.keep is Keep.INPUT
    copied = [WEIGHTS, *[each.bias for each in stacks if each.bias]] + [INDEX] * keeps_input
    copied += [X] * (tensors[UP].requires_grad or experts.up.lora_A > 0 or keeps_input)
    if request.implementation == "batched_mm":  # It gathers the weights too.
        copied += [each.weight for each in stacks if not (each.format or each.lora_A)]
    return copied


def _run(
    run: Run,
    dtype: torch.dtype,
    result: torch.dtype,
    cloned: list[int],
    ignores_autocast: bool,
    tensors: Tensors,
) -> Tensors:
    x, operands = tensors[X], list(tensors)
    for i in cloned:
        operands[i] = operands[i].clone()
    if x.dtype is not dtype:
        operands[X] = x.to(dtype)
    with torch.autocast(x.device.type, enabled=False) if ignores_autocast else nullcontext():
        (out,) = run(tuple(operands))
    return (out if out.dtype is result else out.to(result),)
