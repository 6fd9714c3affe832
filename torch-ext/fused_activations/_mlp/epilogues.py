"""The steps that join an MLP's activation to a GEMM, and the rules that choose their kernels.

Each step can run as the vendor's GEMM and a separate pointwise kernel. It runs as one kernel of
ours, with the activation as its epilogue, where fixed rules that were measured on Hopper favour it.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.cuda import is_current_stream_capturing

from .._core.portable import portable
from .._core.tensors import Run, Tensors, is_lazy
from .._host import devices
from .._pointwise import forms
from .._pointwise.autograd import Rowwise
from .._pointwise.forms import Flags, Form, Kind
from .._runtime.backends import Backend
from .._runtime.operation import Operation, Plan, launch_in_graph
from .._runtime.step import BySize, Kernel, Steps
from . import linear
from .linear import is_transposed
from .settings import MLP, Group, Projecting

DECODE_TOKENS = 64  # Up to here, a GEMM's time is all in reading its weights.
_OUR_GEMM = "its own GEMM"


class Activation(Rowwise):
    def settings_for(self, parent: Any, *options: bool) -> Form:
        """The option says whether the result may overwrite the gate."""
        return forms.over_the_gate(parent.activation) if options[0] else parent.activation


class ActivationBackward(Rowwise):
    """From the projections and dhidden to the projections' gradients, and perhaps `hidden`."""

    def settings_for(self, parent: Any, *options: Any) -> Form:
        return forms.reverse_overwriting(parent.activation, *options)

    def for_compiler(self, form: Form) -> Run | None:
        """If the compiler saw that backward recomputes `hidden`, it would save the forward's."""
        return None if form.kind is Kind.GRADIENTS_AND_VALUE else super().for_compiler(form)


ACTIVATION = Activation("mlp_activation")
ACTIVATION_BACKWARD = ActivationBackward("mlp_activation_backward")


def project_separately(steps: Steps, group: Group, keeps: bool, tensors: Tensors) -> Tensors:
    if group.lora_A:
        projections = linear.forward_with_lora(steps, group, tensors, tensors[0], tensors[-1])
    else:
        projections = linear.forward(steps, group, tensors, tensors[0])
    over_the_gate = steps.is_bound and len(projections) == 2 and not keeps
    hidden = steps[ACTIVATION, over_the_gate](projections)
    return hidden + projections if keeps else hidden


class Project(Operation[Projecting]):
    """From the MLP's tensors, and then any xA, to `hidden`. It is not differentiable."""

    def settings_for(self, parent: MLP, *options: bool) -> Projecting:
        return Projecting(parent.activation, parent.first.as_decoded(), *options)

    def prepare(self, plan: Plan[Projecting], tensors: Tensors) -> Run:
        if plan.in_graph and plan.backend is Backend.TRITON:
            return partial(launch_in_graph, plan)
        _, group, keeps, _ = plan.settings
        vendor = Steps(plan, not plan.in_graph)[project_separately, group, keeps]
        if plan.backend is not Backend.TRITON or not group.weights():
            return vendor
        return _project(plan.settings, tensors, vendor)

    def empty_results(self, settings: Projecting, tensors: Tensors) -> list[Tensor]:
        widths = [settings.width(tensors)]
        widths += [tensors[i].shape[0] for i in settings.group.weights()] * settings.keeps
        return [tensors[0].new_empty(*tensors[0].shape[:-1], width) for width in widths]


def _project(settings: Projecting, tensors: Tensors, vendor: Run) -> Run:
    (activation, group, keeps, is_converted), x = settings, tensors[0]
    width, depth, dtype = settings.width(tensors), x.shape[-1], x.dtype
    transposed, is_adapted = is_transposed(tensors[1]), bool(group.lora_A)
    dense = [tensors[i].t() if transposed else tensors[i] for i in group.weights()]
    dense += [x, *[tensors[i] for i in group.parameters()[len(dense) :]]]
    ranks = [tensors[layer.lora_B].shape[1] for layer in group.layers if is_adapted]
    # The Hopper kernel has one scaling, and divides by it.
    scaling, *others = {layer.scaling for layer in group.layers}
    unserved = activation.spec.layout == "interleaved" or (transposed and is_adapted)
    unserved |= bool(others) or not 2**-16 < abs(scaling) < 2**16
    if unserved or not _are_dense_16_bit(dense, width, depth, *ranks):
        return vendor
    processors, columns = devices.hopper_processors(x.device), width * (1 + activation.gated)
    # Inference leaves autocast's conversions to the vendor's GEMM, and training must match it.
    decodes = devices.dot_accepts(x.device, dtype) and not (transposed or is_adapted)
    decodes &= not (keeps and (activation.spec.layout or is_converted))
    if not (processors or decodes):
        return vendor

    def on_hopper(tensors: Tensors) -> Run | None:
        from . import hopper_trial  # This imports Gluon, which may fail.

        return hopper_trial.forward(settings, tensors)

    def for_decoding(padded: int, tensors: Tensors) -> Run:
        from . import few_tokens  # This imports Triton, which may not be installed.

        return few_tokens.project(settings, padded, tensors)

    def outside_graphs(kernel: Kernel) -> Kernel:
        """Under CUDA graph capture launch overhead does not matter, and the vendor's are faster."""

        def prepare(tensors: Tensors) -> Run | None:
            run = kernel.prepare(tensors)
            return run and (lambda x: (vendor if is_current_stream_capturing() else run)(x))

        return Kernel(kernel.name, kernel.binary, prepare)

    hopper = Kernel(_OUR_GEMM, (settings, transposed), on_hopper)
    few = {n: Kernel(_OUR_GEMM, (settings,), partial(for_decoding, n)) for n in (1, 16, 32, 64)}
    quick_hopper, quick_few = outside_graphs(hopper), outside_graphs(few[64])
    outruns_host = devices.outruns_the_host(x.device)

    def choose(shape: torch.Size) -> list[Kernel]:
        tokens = shape[:-1].numel()
        # Our plain kernel is the quickest to launch, which counts while the host sets the pace.
        # It is slow on the GPU, so its limit is half of the usual one, or a quarter in inference.
        is_quick = outruns_host and is_host_bound(tokens, width * depth * (2 if keeps else 4))
        if not (decodes and is_quick) and hopper_wins(processors, tokens, columns, depth, False):
            return [hopper]
        if decodes and is_decode_size(processors, tokens, width):
            return [few[next((n for n in few if tokens <= n), 64)]]
        if decodes and is_quick:
            return [quick_few]
        return [quick_hopper] if _hopper_is_quick(processors, tokens, columns, depth) else []

    return BySize(choose, vendor)


class DecodeDown(Operation[None]):
    """`F.linear` of `hidden`, the down weight and any bias, without gradients."""

    def prepare(self, plan: Plan[None], tensors: Tensors) -> Run:
        device, depth = tensors[0].device, tensors[1].shape[1]
        if devices.is_turing(device) or not _are_dense_16_bit(tensors, depth):
            return _linear
        from . import few_tokens

        kernels = {n: Kernel(_OUR_GEMM, "down", partial(few_tokens.down, n)) for n in (1, 16)}
        most = 16 if few_tokens.beats_the_vendor(tensors[1]) else 1

        def choose(shape: torch.Size) -> list[Kernel]:
            tokens = shape[:-1].numel()
            return [kernels[1 if tokens == 1 else 16]] if tokens <= most else []

        return BySize(choose, _linear)


def _linear(tensors: Tensors) -> Tensors:
    return (F.linear(*tensors),)


@portable
class Differentiating(NamedTuple):
    activation: Form
    needed: Flags  # Which of the projections need a gradient.
    with_hidden: bool  # Whether `hidden` is computed again, as the last result.
    overwrites: bool  # Whether each gradient may be stored over its projection.


class DownBackward(Operation[Differentiating]):
    """`ActivationBackward`, with the GEMM that gives dhidden. It is not differentiable.

    Its tensors are the projections, dy and the down weight, and with LoRA then dxA and lora_A.
    """

    def settings_for(self, parent: MLP, *options: Any) -> Differentiating:
        return Differentiating(parent.activation, *options)

    def prepare(self, plan: Plan[Differentiating], tensors: Tensors) -> Run:
        if plan.in_graph:
            return partial(launch_in_graph, plan)
        steps, count = Steps(plan, True), len(plan.settings.activation.operand_counts)
        key = (ACTIVATION_BACKWARD, *plan.settings[1:], True)

        def vendor(tensors: Tensors) -> Tensors:
            dy, weight, *lora = tensors[count:]
            dhidden = lora[0].mm(lora[1]).addmm_(dy, weight) if lora else dy.mm(weight)
            return steps[key]((*tensors[:count], dhidden))

        if plan.backend is not Backend.TRITON:
            return vendor
        return _down_backward(forms.reverse_overwriting(*plan.settings, True), tensors, vendor)

    def empty_results(self, settings: Differentiating, tensors: Tensors) -> list[Tensor]:
        inputs = tensors[: len(settings.activation.operand_counts)]
        results = [torch.empty_like(x) for x, flag in zip(inputs, settings.needed) if flag]
        shape = forms.value_shape(settings.activation, inputs)
        return results + [tensors[-1].new_empty(shape)] * settings.with_hidden


def _down_backward(form: Form, tensors: Tensors, vendor: Run) -> Run:
    count = len(form.operand_counts) - 1
    inputs, (dy, weight, *lora) = tensors[:count], tensors[count:]
    (depth, width), transposed = weight.shape, is_transposed(weight)
    dense = [*inputs, dy, weight.t() if transposed else weight, *lora]
    ranks, processors = [len(A) for A in lora[1:]], devices.hopper_processors(dy.device)
    if not processors or (transposed and lora) or form.spec.layout == "interleaved":
        return vendor
    if not _are_dense_16_bit(dense, width, depth, *ranks):
        return vendor

    def on_hopper(tensors: Tensors) -> Run | None:
        from . import hopper_trial  # This imports Gluon, which may fail.

        return hopper_trial.backward(form, tensors)

    hopper = Kernel(_OUR_GEMM, (form, transposed, len(ranks)), on_hopper)

    def choose(shape: torch.Size) -> list[Kernel]:
        tokens = shape[0]
        if not ranks and is_host_bound(tokens, width * depth):
            return []  # The tensor descriptors take the host longer than the vendor's launch does.
        return [hopper] if hopper_wins(processors, tokens, width, depth, True) else []

    return BySize(choose, vendor)


PROJECT, DECODE_DOWN = Project("project"), DecodeDown("decode_down")
DOWN_BACKWARD = DownBackward("down_backward")


def _are_dense_16_bit(tensors: list[Tensor] | Tensors, *row_lengths: int) -> bool:
    """Whether all have one 16-bit dtype, and every row starts at a multiple of 16 bytes."""
    dtype = tensors[0].dtype
    if dtype not in (torch.bfloat16, torch.float16) or any(n % 8 for n in row_lengths):
        return False
    return all(
        x.dtype is dtype and x.is_contiguous() and x.numel() and x.data_ptr() % 16 == 0
        for x in tensors
    ) and not any(map(is_lazy, tensors))


# In the rules below, `processors` counts a Hopper GPU's multiprocessors, and is 0 on any other.


def is_host_bound(tokens: int, weights: int) -> bool:
    """Whether Hopper trains layers of that many weights faster than the host launches them."""
    return tokens * weights <= 2**34


def is_decode_size(processors: int, tokens: int, width: int) -> bool:
    """On Hopper a narrow layer can take more tokens, while its programs need at most two waves."""
    programs = math.ceil(tokens / DECODE_TOKENS) * math.ceil(width / 64)
    return tokens <= DECODE_TOKENS or (tokens <= 4 * DECODE_TOKENS and programs <= 2 * processors)


def hopper_wins(processors: int, tokens: int, columns: int, depth: int, is_backward: bool) -> bool:
    """Our tiles have one size, so they lose if their last wave leaves much of the GPU idle."""
    if not processors or tokens <= DECODE_TOKENS:
        return False
    tiles = _hopper_tiles(tokens, columns)
    waves = math.ceil(tiles / processors)
    busy = tiles / (waves * processors)
    if is_backward:  # This epilogue is the slower one, so the GEMM must be deep enough to hide it.
        return busy >= 0.84 and waves >= 2 and depth >= 512
    return busy * (1 + 512 / depth) >= 0.95  # The shallower the GEMM, the more a second pass costs.


def _hopper_is_quick(processors: int, tokens: int, columns: int, depth: int) -> bool:
    """Whether our kernel ends within about 40 µs, which the host needs for separate launches."""
    if not processors or tokens <= DECODE_TOKENS:
        return False
    return math.ceil(_hopper_tiles(tokens, columns) / processors) * depth <= 4096


def _hopper_tiles(tokens: int, columns: int) -> int:
    return math.ceil(tokens / 128) * math.ceil(columns / 256)
