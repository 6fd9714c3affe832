"""Works out the arguments of kernels-src/few_tokens.py."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.geometry import Dims, Sized, View, row_major
from .._core.spec import NO_OPTIONS, Spec
from .._core.tensors import Run, Tensors
from .._host.devices import hopper_processors, shared_memory
from .._kernels.few_tokens import project_few_tokens
from .._runtime.kernel_arguments import formula_for, given_options, options_used
from .._runtime.launch import Launch
from .settings import Projecting


def project(settings: Projecting, padded: int, tensors: Tensors) -> Run:
    """Each program takes `padded` tokens. Only with 64 may there be more than one program's."""
    (sources, biases), width = settings.views(tensors), settings.width(tensors)
    outputs = 1 + len(settings.group.layers) * settings.keeps
    return _launch(settings.activation.spec, padded, tensors, width, biases, outputs, sources)


def down(padded: int, tensors: Tensors) -> Run:
    return _launch(None, padded, tensors, len(tensors[1]), (2 if tensors[2:] else 0,), 1)


def _launch(
    spec: Spec | None,
    padded: int,
    tensors: Tensors,
    width: int,
    biases: Dims,
    outputs: int,
    sources: Sequence[View] = (),
) -> Run:
    x, dtype = tensors[0], tensors[0].dtype
    rows, block, stages = _tile(padded, width, len(biases), spec is None, shared_memory(x.device))
    constants = dict(  # These are in the order of the kernel's parameters.
        given_options=tuple(given_options(spec) if spec else NO_OPTIONS),
        OPTIONS_USED=options_used(spec) if spec else (),
        FORMULA=spec and formula_for(spec.activation, (x,)),
        BIASES=biases,
        WIDTH=width,
        DEPTH=x.shape[-1],
        TOKENS=padded,
        ROWS=rows,
        BLOCK=block,
    )

    def sized(shape: torch.Size) -> Sized:
        tokens, output = shape[:-1].numel(), row_major((*shape[:-1], width), dtype)
        programs = math.ceil(width / rows) * math.ceil(tokens / padded)
        return Sized(programs, [tokens, *constants.values()], [output] * outputs)

    return Launch(
        project_few_tokens, sized, tensors, sources=sources, num_warps=4, num_stages=stages
    ).run


def _tile(tokens: int, width: int, weights: int, is_down: bool, shared: int) -> tuple[int, ...]:
    """A program's rows, the columns of a step, and how many steps load at once."""
    if tokens == 1:  # A step reads 2048 weights. One row at a time keeps a narrow layer's GPU full.
        rows = 2 if weights == 1 and width >= 4096 else 1
        return rows, 2048 // (rows * weights), 1
    if is_down:
        rows, block, stages = _rows_of_down(width), 1024 if 1024 < width <= 2048 else 512, 4
    else:  # With three stages, two programs of a wide layer share a multiprocessor.
        rows, block, stages = 64, 128 if shared > 2**17 else 64, 3 if width > 8192 else 4
    return rows, block, min(stages, shared // (2 * block * (rows * weights + tokens)))


def _rows_of_down(outputs: int) -> int:
    return 16 if outputs <= 2048 else 32


def beats_the_vendor(down_weight: Tensor) -> bool:
    """For 2 to 16 tokens. A down weight has few rows, and unlike the vendor we do not split them.

    So either the rows must just fill a Hopper GPU, or be short enough for the launch to dominate.
    """
    (outputs, depth), processors = down_weight.shape, hopper_processors(down_weight.device)
    programs = -(-outputs // _rows_of_down(outputs))
    return programs <= processors and (programs >= 0.9 * processors or depth <= 3072)
