"""Chooses how much of a fused module's work is ours, for the tensors that a call meets.

A program asks at up to two places: `from_input` before the projections, and `from_projections`
after them, if it has had to compute them itself. A LoRA layer that is called asks `of_one_layer`.
binding.py remembers each answer for its state.

Tensors that only torch takes, such as a bool mask, get the module's own steps. So a fused module
raises only where its own code would. A batch that is too small to gain also gets those steps.
"""

from __future__ import annotations

from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..._core import checks
from ..._core.spec import Spec
from ..._core.tensors import (
    Run,
    Tensors,
    are_plain,
    as_dtype,
    as_rows,
    autocast_dtype,
    linear_dtype,
)
from ..._host import devices
from ..._host.distributed import are_dtensors, is_pending
from ..._mlp.adapters import Copies
from ..._mlp.passes import WHOLE_MLP
from ..._mlp.settings import MLP, Group, Keep, Linear, lay_out, like_decoded, misfit
from ..._pointwise.autograd import RELU_SAVING_OUTPUT
from ..._quantized.fp8_cache import activate_operation
from ..._runtime.binding import Binder
from ..._runtime.modes import EAGER, describe
from ..peers.lora import Layer
from .adapters import WithAdapters, obstacle_to_adapters, saves_its_input


class Saves(Enum):
    """What backward keeps for the activation.

    We must not keep a tensor that the module's own code does not, if the caller could go on to
    write to that tensor. Autograd would then raise in backward.
    """

    INPUTS = "its input"
    COPY = "a copy of its input"
    OUTPUT = "its output"
    AS_TORCH = "its output, since torch's own runs when a gradient is needed"


class Call(NamedTuple):
    """What the trace says about an activation and the layers around it."""

    spec: Spec
    projections: int  # How many tensors the activation takes.
    saves: Saves
    keep: Keep
    alike: bool  # Whether the steps give one input's shape or dtype, so that both must have it.
    widens: bool  # Whether the steps include a power, and other code can see the result's dtype.
    # Only float64 notices rounded constants, `.float()` or softplus's threshold.
    serves_float64: bool
    up_first: bool  # Whether the module calls the up projection before the gate's.
    declines_small_batches: bool  # Whether torch trains those instead: see `_min_elements`.
    linear: Any  # The function that its plain layers call, or None if it has none.

    def serves(self, x: Tensor) -> bool:
        return checks.is_floating(x) and (self.serves_float64 or x.dtype is not torch.float64)

    def keep_without_down(self) -> Keep:
        """FP8 saves memory only if the next layer does not keep the one input's equal anyway."""
        is_gated = bool(self.spec.layout) or self.projections == 2
        return Keep.FP8 if self.keep is Keep.FP8 and is_gated else Keep.PROJECTIONS


class Reach(Enum):
    """Which steps a route takes over. `run` returns what follows the colon."""

    NOTHING = 0
    ACTIVATION = 1  # The activation: hidden.
    DOWN_LORA = 2  # That, and the down projection's adapters: their term, and hidden.
    DOWN = 3  # The activation and the whole down projection: the output.
    INPUT = 4  # The projections, the activation and any down projection: the last one's result.
    ALL_LORA = 5  # All but the base layers, which are called as modules.
    SMALL_BATCH = 6  # Nothing, because torch is faster on so few tokens.


class Route(NamedTuple):
    reach: Reach
    run: Any = None
    min_elements: int = 0  # A call whose first tensor has fewer takes SMALL_BATCH instead.


UNFUSED, SMALL_BATCH = Route(Reach.NOTHING), Route(Reach.SMALL_BATCH)

Request = tuple[Call, tuple[Layer, ...]]


def from_input(request: Request, tensors: Tensors, is_bound: bool) -> Route:
    """The tensors are x, and then those of the layers as `lora.read` gives them."""
    (call, layers), x = request, tensors[0]
    if not (layers and are_plain((x,)) and call.serves(x)):
        return UNFUSED
    first, down = layers[: call.projections], layers[call.projections :]
    if call.widens and not down and dtype_after(x, True, True) is not dtype_after(x, True, False):
        return UNFUSED
    # A layer of bitsandbytes' gives the dtype of its input, which a power may have widened.
    if call.widens and layers[-1].is_quantized and dtype_after(x, False, True) is not x.dtype:
        return UNFUSED
    keep = call.keep if down else call.keep_without_down()
    counts, formats = [each.base for each in layers], [each.format for each in layers]
    # On 4-bit layers with a float32 input, the module's own activation is in float32.
    spec = call.spec._replace(in_float32=True) if formats[0] else call.spec
    mlp = lay_out(spec, keep, 0, counts[: len(first)], counts[len(first) :], formats)
    if not all(counts):
        is_served = all([each.is_quantized and each.adapters and not each.base for each in layers])
        is_served &= not any([adapter.is_biased for each in first for adapter in each.adapters])
        if not is_served or is_dynamo_compiling() or obstacle_to_adapters(mlp, layers, tensors):
            return UNFUSED
        return Route(Reach.ALL_LORA, partial(beside_bases, Binder(_from_bases), request))
    run = _with_layers(call, mlp, layers, tensors, is_bound)
    if run is None:
        return UNFUSED
    return Route(Reach.INPUT, run, _min_elements(request, tensors, takes_x=True))


def of_one_layer(layers: tuple[Layer, ...], tensors: Tensors, is_bound: bool) -> Route:
    """The tensors are x, and then those of a LoRA layer. With ALL_LORA, `run` gives its term."""
    (layer,), x = layers, tensors[0]
    if not (layer.adapters and describe((x,))[0] is EAGER and x.is_contiguous() and x.numel()):
        return UNFUSED
    # We save x. If no lora_A is trained, as in LoRA-FA, the layer's own code does not.
    records = is_grad_enabled() and any([each.requires_grad for each in tensors])
    if records and not tensors[1 + layer.base].requires_grad:
        return UNFUSED
    mlp = lay_out(None, Keep.PROJECTIONS, 0, (layer.base,), (), (layer.format,))
    run = _with_layers(None, mlp, layers, tensors, is_bound)
    return UNFUSED if run is None else Route(Reach.INPUT if layer.base else Reach.ALL_LORA, run)


def beside_bases(binder: Binder[Run], request: Request, tensors: Tensors, *layers: Any) -> Tensor:
    """The MLP's output, from the tensors that `from_input` got, and from the LoRA layers."""
    x, bases = tensors[0], [layer.base_layer for layer in layers[:-1]]
    rows = as_rows(x)
    inputs = (rows, *[base(rows) for base in bases])
    operands = inputs + tensors[1:]
    term, hidden = binder.route(request, operands, len(inputs))(operands)
    del inputs, operands
    out = add_base_layer(layers[-1], term, hidden)
    return out.view(*x.shape[:-1], out.shape[1])


def _from_bases(request: Request, tensors: Tensors, is_bound: bool) -> Run:
    call, layers = request
    activation, keep, _, down = lay_out(call.spec, call.keep, 0, [0] * call.projections, [0])
    first = Group(tuple([Linear(base=i + 1) for i in range(call.projections)]))
    mlp = MLP(activation, keep, first, down)
    return WithAdapters(mlp, layers, call.up_first, is_grad_enabled(), tensors, is_bound).run


def from_projections(request: Request, tensors: Tensors, is_bound: bool) -> Route:
    """The tensors are the projections, and then those of any down projection."""
    call, layers = request
    inputs = tensors[: call.projections]
    if not _can_activate(call, inputs):
        return UNFUSED
    dtype = dtype_after(inputs[0], False, call.widens)
    min_elements = _min_elements(request, tensors, takes_x=False)
    if layers and dtype is inputs[0].dtype and (layers[0].base or layers[0].adapters):
        mlp = lay_out(call.spec, call.keep, len(inputs), (), (layers[0].base,))
        if (run := _with_layers(call, mlp, layers, tensors, is_bound)) is not None:
            return Route(Reach.DOWN if layers[0].base else Reach.DOWN_LORA, run, min_elements)

    records = is_grad_enabled() and inputs[0].requires_grad
    if (dtype is not inputs[0].dtype and call.alike) or (records and call.saves is Saves.AS_TORCH):
        return UNFUSED
    keep = call.keep_without_down()
    if records and call.saves is Saves.OUTPUT:
        run = partial(RELU_SAVING_OUTPUT.call, call.spec)
    elif is_bound and dtype is inputs[0].dtype:
        run = WHOLE_MLP.bind(lay_out(call.spec, keep, len(inputs), (), ()), inputs, True)
    else:
        run = partial(activate_operation(keep is Keep.FP8).call, call.spec)
    if dtype is not inputs[0].dtype:
        run = partial(_on_a_converted_gate, run, dtype)
    elif records and call.saves is Saves.COPY:
        run = partial(_on_a_copy, run)
    return Route(Reach.ACTIVATION, run, min_elements)


def _min_elements(request: Request, tensors: Tensors, takes_x: bool) -> int:
    """How large the first tensor must be for a route to train at least as fast as torch does.

    If torch's activation is one kernel, we save hardly a launch, and our backward is Python. That
    loses for as long as the host sets the pace.
    """
    (call, layers), first = request, tensors[0]
    if not (call.declines_small_batches and is_grad_enabled()):
        return 0
    if not any([each.requires_grad for each in tensors]):
        return 0
    if any([layer.adapters or layer.is_quantized or not layer.base for layer in layers]):
        return 0
    # A physics-informed network has float32 activations, whose higher derivatives do gain.
    has_down = len(layers) > int(takes_x)
    if not has_down and linear_dtype(first.dtype, first.device).itemsize > 2:
        return 0
    # A shallow GEMM takes as long as its memory traffic, as does an activation alone.
    depth = first.shape[-1] if takes_x else tensors[1].shape[0] if has_down else 0
    activations = devices.small_batch_limit(first.device) // max(depth, 1024)
    return activations * depth // max(tensors[1].shape[0], 1) if takes_x else activations


def _with_layers(
    call: Call | None, mlp: MLP, layers: tuple[Layer, ...], tensors: Tensors, is_bound: bool
) -> Run | None:
    """The operation that also does the layers' work, or None if they must do it themselves."""
    # Our operation calls F.linear. If that is a patch around `linear`, it has been traced already.
    if call is not None and call.linear is not None and call.linear is not F.linear:
        return None
    x, is_quantized = tensors[0], any([layer.format is not None for layer in layers])
    if is_quantized and not _can_decode(mlp, tensors):
        return None
    examples, encoded = like_decoded(mlp, tensors), mlp.first.encoded() + mlp.down.encoded()
    if not all([checks.is_floating(each) for i, each in enumerate(examples) if i not in encoded]):
        return None
    if is_quantized:  # Such a layer converts x itself.
        examples = (examples[1].new_empty(()).expand(x.shape), *examples[1:])
    if misfit(mlp, examples) is not None:
        return None

    # We save x for LoRA and for keep="input". If the module's own layers save only copies of it, a
    # caller may write to it, so we save a copy too. In a model x is then freed.
    is_adapted = any([layer.adapters for layer in layers[: len(mlp.first.layers)]])
    copies_x = is_grad_enabled() and (mlp.keep is Keep.INPUT or is_adapted)
    copies_x = copies_x and linear_dtype(x.dtype, x.device) is x.dtype
    copies_x = copies_x and not saves_its_input(mlp, layers, tensors)
    if not any([layer.adapters for layer in layers]):
        run = WHOLE_MLP.bind(mlp, tensors, is_bound, Copies(copies_x))
    elif obstacle_to_adapters(mlp, layers, (x, *examples[1:])):
        return None
    else:
        up_first = call is not None and call.up_first
        run = WithAdapters(mlp, layers, up_first, copies_x, tensors, is_bound).run
    return partial(_in_the_inputs_dtype, run) if examples[0].dtype is not x.dtype else run


def _can_decode(mlp: MLP, tensors: Tensors) -> bool:
    """Whether all the weights are in 4 bits, and are decoded to one dtype."""
    dtypes = set()
    for layer in mlp.first.layers + mlp.down.layers:
        if not (layer.format and layer.format.fits(tuple([tensors[i] for i in layer.encoded()]))):
            return False
        dtypes.add(layer.format.dtype)
    return len(dtypes) == 1 and describe(tensors)[0] is EAGER


def _in_the_inputs_dtype(run: Run, tensors: Tensors) -> Tensors:
    return (as_dtype(run(tensors)[0], tensors[0].dtype),)


def _can_activate(call: Call, inputs: Tensors) -> bool:
    gate, up = inputs[0], inputs[-1]
    is_local = all([are_plain((x,)) or is_pending(x) for x in inputs])
    if not ((is_local or are_dtensors(inputs)) and call.serves(gate) and call.serves(up)):
        return False
    if call.spec.layout:
        return gate.dim() > 0 and gate.shape[-1] % 2 == 0
    if call.alike and not (gate.shape == up.shape and gate.dtype is up.dtype):
        return False
    return gate.device == up.device and checks.can_broadcast(gate, up)


def _on_a_copy(run: Run, tensors: Tensors) -> Tensors:
    return run((tensors[0].clone(), *tensors[1:]))


def _on_a_converted_gate(run: Run, dtype: torch.dtype, tensors: Tensors) -> Tensors:
    return run((tensors[0].to(dtype), *tensors[1:]))


def add_base_layer(layer: Any, term: Tensor, hidden: Tensor) -> Tensor:
    """Finish a LoRA layer's work, after a route that has computed only its adapters' term."""
    result = layer.base_layer(hidden)
    return as_dtype(result + term, result.dtype)


def dtype_after(x: Tensor, projection: bool, power: bool) -> torch.dtype:
    """The dtype that x has after a linear layer, a power, or both in that order.

    A GPU's autocast takes `pow`, `square` and `softplus` to float32, and so all that follows.
    """
    dtype = linear_dtype(x.dtype, x.device) if projection else x.dtype
    if not power or autocast_dtype(x.device) is None:
        return dtype
    return torch.empty(0, dtype=dtype, device=x.device).pow(2).dtype
