"""Launches kernels-src/grouped_hopper.py, once each binary has passed its trial.

_mlp/hopper_trial.py says why and how. A trial is compared with the step's expression in float64.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .._core.geometry import Layout, Sized
from .._core.tensors import Run, Tensors
from .._kernels.gluon_names import TensorDescriptor
from .._kernels.grouped_hopper import SHARED, grouped_gemm_on_hopper, grouped_weight_grad_on_hopper
from .._mlp import hopper_trial
from .._mlp.hopper_trial import Draw
from .._mlp.linear import is_transposed
from .._runtime.launch import Launch
from .launches import gemm_arguments, launch_gemm, weight_grad_arguments
from .routing import SORT, Routing
from .settings import ENDS, FACTOR, POSITION, ROWS, WEIGHT, Gemm

_OPTIONS: dict[str, Any] = {"num_warps": 4, "maxnreg": 168}

# Each of a trial's runs and widths ends within a tile, and its second expert has no rows.
_TOKENS, _CHOSEN, _EXPERTS, _WIDTH, _DEPTH = 300, (0, 2, 0, 0, 2), 3, 336, 384


def gemm(step: Any, gemm: Gemm, tensors: Tensors) -> Run | None:
    weight, choices = tensors[WEIGHT], tensors[POSITION].shape[1]
    transposed, rank = is_transposed(weight), tensors[FACTOR].shape[2] if gemm.is_adapted else 0
    columns, rows = _WIDTH * weight.shape[1] // gemm.width(weight), _TOKENS * choices

    def problem(draw: Draw) -> tuple[Tensors, Tensors]:
        def stack(depth: int) -> torch.Tensor:
            shape = (depth, columns) if transposed else (columns, depth)
            return (draw(_EXPERTS, *shape) / 16).transpose(1, 2 if transposed else 1)

        given = [stack(_DEPTH), draw(_TOKENS if gemm.gathers else rows, _DEPTH)]
        given += _routing(choices).for_gemm()
        given += [draw(rows, rank), stack(rank)] if rank else []
        if gemm.activation is not None:
            given.append(draw(_TOKENS, choices).to(tensors[-1 - gemm.is_backward()].dtype))
        if gemm.is_backward():
            given.append(draw(rows, _WIDTH * tensors[-1].shape[1] // weight.shape[1]))
        inputs, exact = _on_device_and_exact(given)
        (result,) = step.expression(Gemm(gemm.gathers, gemm.is_adapted), exact)
        return inputs, step.epilogue(gemm, exact, result.to(weight.dtype).double())

    binary = (gemm, transposed, choices, rank, *[x.dtype for x in tensors])
    return hopper_trial.after_trial(partial(_launch_gemm, gemm), problem, tensors, binary)


def weight_grad(step: Any, gathers: tuple[bool, bool], tensors: Tensors) -> Run | None:
    choices = tensors[POSITION].shape[1]

    def problem(draw: Draw) -> tuple[Tensors, Tensors]:
        operands = [draw(_TOKENS * (1 if flag else choices), _WIDTH) for flag in gathers]
        given, exact = _on_device_and_exact([*operands, *_routing(choices).for_gemm()])
        return given, step.expression(gathers, exact)

    launch = partial(_launch_weight_grad, gathers)
    return hopper_trial.after_trial(launch, problem, tensors, (step.name, gathers, choices))


def _routing(choices: int) -> Routing:
    index = torch.tensor(_CHOSEN, device="cpu").repeat(_TOKENS * choices // len(_CHOSEN))
    return Routing(*SORT.expression(None, (index.view(_TOKENS, choices), index[:_EXPERTS])))


def _on_device_and_exact(tensors: list[torch.Tensor]) -> tuple[Tensors, Tensors]:
    """The expression reads `ends`, which stays on the CPU so that it need not wait for the GPU."""
    given = [x.to(tensors[0].device, non_blocking=True) for x in tensors]
    exact = [x.double() if x.is_floating_point() else x for x in given]
    exact[ENDS] = tensors[ENDS]
    return tuple(given), tuple(exact)


def _launch_gemm(gemm: Gemm, tensors: Tensors, programs: int) -> Run:
    weight = tensors[WEIGHT]
    (experts, columns, depth), transposed = weight.shape, is_transposed(weight)
    span = (256 if gemm.gathers else 128) * gemm.width(weight) // columns
    shape = [experts * depth, columns] if transposed else [experts * columns, depth]
    block, x = [64, span] if transposed else [span, 64], tensors[ROWS]
    descriptors = [TensorDescriptor(weight, shape, [shape[1], 1], block, SHARED.value)]
    if not gemm.gathers:
        descriptors.append(TensorDescriptor(x, [*x.shape], [depth, 1], [128, 64], SHARED.value))
    arguments = [*[None] * gemm.gathers, *gemm_arguments(gemm, tensors), transposed]

    def sized(rows: int, outputs: list[Layout]) -> Sized:
        return Sized(programs, arguments, outputs, None, [shape, [rows, depth]])

    kernel = grouped_gemm_on_hopper
    return launch_gemm(kernel, gemm, tensors, sized, descriptors=descriptors, **_OPTIONS)


def _launch_weight_grad(gathers: tuple[bool, bool], tensors: Tensors, programs: int) -> Run:
    arguments, output = weight_grad_arguments(gathers, tensors)
    sized = Sized(programs, [*arguments, output.shape[0]], [output])
    return Launch(grouped_weight_grad_on_hopper, sized, tensors, counted=ENDS, **_OPTIONS).run
