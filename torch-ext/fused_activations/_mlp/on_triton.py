"""Chooses, by fixed rules, between our own matrix products and the vendor's.

Each function takes example tensors, and a function that does the work `separately` with the
vendor's product and the pointwise kernel. It returns whichever was faster at such sizes on an H200.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Callable

import torch
from torch import Tensor
from torch.cuda import is_current_stream_capturing
from torch.overrides import has_torch_function

from .._core.geometry import Dims
from .._core.tensors import Run, Tensors, is_lazy
from .._host import devices
from .._host.torch_state import function_mode_intercepts, may_be_watched
from .._pointwise.forms import Form
from .._runtime.backends import warn_once
from .._runtime.cache import Cache
from .linear import is_transposed
from .settings import MLP

FEW_TOKENS = 64

_failures: Cache[bool] = Cache(1024)


def forward(mlp: MLP, keeps: bool, tensors: Tensors, separately: Run) -> Run:
    """For the projections and their activation."""
    x, weights, spec = tensors[0], tensors[1 : 1 + len(mlp.biased)], mlp.activation.spec
    *leading, width = mlp.product_shape(tensors)
    tokens, depth, transposed = math.prod(leading), x.shape[-1], is_transposed(weights[0])
    dense = [t.t() if transposed and 1 <= i <= len(weights) else t for i, t in enumerate(tensors)]
    ranks = [expander.shape[1] for expander in tensors[mlp.reduced_index() + 1 :]]
    scalings = set(mlp.scalings[:-1])  # The Hopper kernel has one scaling, and divides by it.
    unserved = spec.layout == "interleaved" or (transposed and mlp.adapted)
    unserved |= len(scalings) > 1 or not 2**-16 < abs(scalings.pop()) < 2**16
    if unserved or not _are_dense_16_bit(dense, width, depth, *ranks):
        return separately
    columns = width * (1 + mlp.activation.gated)

    def prepare(tensors: Tensors) -> Run | None:
        from . import hopper_trial  # This imports Gluon, which may fail.

        return hopper_trial.forward(mlp, keeps, tensors)

    on_hopper = _Attempt(prepare, separately, ("forward", mlp, keeps, transposed, x.dtype))
    if _suits_hopper(x.device, tokens, columns, depth, False):
        return on_hopper
    is_served = devices.dot_accepts(x.dtype) and not (keeps or transposed or mlp.adapted)
    if is_served and _are_few(x, tokens, width):
        from . import few_tokens  # This imports Triton, which may not be installed.

        return _Attempt(partial(few_tokens.forward, mlp), separately, ("few", mlp, x.dtype))
    if keeps or not _is_brief_on_hopper(x.device, tokens, columns, depth):
        return separately
    # One launch spares the host, which sets the pace here. A graph has no host to spare.
    return lambda tensors: (separately if is_current_stream_capturing() else on_hopper)(tensors)


def linear(shape: Dims, parameters: Tensors, separately: Run) -> Run:
    """For the down projection of a new tensor of that shape."""
    tokens, weight = math.prod(shape[:-1]), parameters[0]
    if not (1 <= tokens <= 16 and _are_dense_16_bit(parameters, weight.shape[1])):
        return separately
    from . import few_tokens

    if tokens > 1 and not few_tokens.beats_the_vendor(weight):
        return separately
    return _Attempt(few_tokens.linear, separately, ("linear", weight.dtype))


def backward(form: Form, tensors: Tensors, separately: Run) -> Run:
    """For the product of a gradient with the down weight, and then `form`."""
    count = len(form.operand_counts) - 1
    inputs, (rows, weight, *adapter) = tensors[:count], tensors[count:]
    (tokens, depth), width, transposed = rows.shape, weight.shape[1], is_transposed(weight)
    dense = [*inputs, rows, weight.t() if transposed else weight, *adapter]
    ranks = [len(reducer) for reducer in adapter[1:]]
    alike = form.spec.layout != "interleaved" and inputs[0].shape == inputs[-1].shape
    if (transposed and adapter) or not (alike and _are_dense_16_bit(dense, width, depth, *ranks)):
        return separately
    if not _suits_hopper(rows.device, tokens, width, depth, True):
        return separately

    def prepare(tensors: Tensors) -> Run | None:
        from . import hopper_trial  # This imports Gluon, which may fail.

        return hopper_trial.backward(form, tensors)

    return _Attempt(prepare, separately, ("backward", form, transposed, len(ranks), rows.dtype))


def _are_dense_16_bit(tensors: list[Tensor] | Tensors, *row_lengths: int) -> bool:
    """Whether all have one 16-bit dtype, and every row starts at a multiple of 16 bytes."""
    dtype = tensors[0].dtype
    if dtype not in (torch.bfloat16, torch.float16) or any(n % 8 for n in row_lengths):
        return False
    return all(
        x.dtype is dtype and x.is_contiguous() and x.numel() and x.data_ptr() % 16 == 0
        for x in tensors
    ) and not any(map(is_lazy, tensors))


def _are_few(x: Tensor, tokens: int, width: int) -> bool:
    """On Hopper a narrow layer can take more, as long as its programs need at most two rounds."""
    programs = math.ceil(tokens / FEW_TOKENS) * math.ceil(width / 64)
    fits = tokens <= 4 * FEW_TOKENS and programs <= 2 * devices.hopper_processors(x.device)
    return tokens <= FEW_TOKENS or fits


def _suits_hopper(
    device: torch.device, tokens: int, columns: int, depth: int, is_backward: bool
) -> bool:
    """Our tiles have one size, so they lose if their last round leaves much of the GPU idle."""
    processors = devices.hopper_processors(device)
    if not processors or tokens <= FEW_TOKENS:
        return False
    tiles = _hopper_tiles(tokens, columns)
    rounds = math.ceil(tiles / processors)
    busy = tiles / (rounds * processors)
    if is_backward:  # Its rule takes longer, and must have enough of a product to hide behind.
        return busy >= 0.84 and rounds >= 2 and depth >= 512
    return busy * (1 + 512 / depth) >= 0.95  # The shallower the product, the more a pass costs.


def _is_brief_on_hopper(device: torch.device, tokens: int, columns: int, depth: int) -> bool:
    """Whether our kernel ends within about 40 µs, which the host needs for separate launches."""
    processors = devices.hopper_processors(device)
    if not processors or tokens <= FEW_TOKENS:
        return False
    return math.ceil(_hopper_tiles(tokens, columns) / processors) * depth <= 4096


def _hopper_tiles(tokens: int, columns: int) -> int:
    return math.ceil(tokens / 128) * math.ceil(columns / 256)


class _Attempt:
    """Prepares a kernel on its first run. If that fails, the work is done separately for good.

    Args:
        prepare: From the first tensors to the kernel's run, or to None if it must be asked again.
        kernel: Names what has to be compiled, so that a failure is not repeated for each shape.
    """

    def __init__(
        self, prepare: Callable[[Tensors], Run | None], separately: Run, kernel: object
    ) -> None:
        self._prepare, self._separately, self._kernel = prepare, separately, kernel
        self._run: Run | None = separately if _failures.get(kernel) else None

    def __call__(self, tensors: Tensors) -> Tensors:
        # Selective checkpointing, FLOP counters and fake quantisation must see the products.
        if may_be_watched() or (has_torch_function(tensors) and function_mode_intercepts()):
            return self._separately(tensors)
        if self._run is not None:
            return self._run(tensors)
        try:
            if run := self._prepare(tensors):
                results, self._run = run(tensors), run
                return results
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Compilers and drivers raise errors of many kinds.
            self._run = self._separately
            _failures.put(self._kernel, True)
            warn_once(
                "fused-activations is using the vendor's matrix product and a separate activation, "
                f"because its own failed ({type(error).__name__}: {error})"
            )
        return self._separately(tensors)
