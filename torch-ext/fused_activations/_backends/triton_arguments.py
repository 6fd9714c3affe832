"""The arguments that all of the Triton kernels take."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

import torch
import triton.language as tl

from .._kernels import formulas
from .._spec import NO_OPTIONS, Options
from . import Inputs
from .geometry import View


def whole(tensors: Sized) -> list[View]:
    """A pointer to the start of each."""
    return [View(i, 0, ()) for i in range(len(tensors))]


def options_used(options: Options) -> tuple[bool, ...]:
    return tuple(given != default for given, default in zip(options, NO_OPTIONS))


def compute_type(tensors: Inputs) -> tl.dtype:
    return tl.float64 if any_double(tensors) else tl.float32


def any_double(tensors: Inputs) -> bool:
    return any(x.dtype is torch.float64 for x in tensors)


def formula_for(activation: str, inputs: Inputs) -> Any:
    formula = getattr(formulas, activation)
    if inputs[0].element_size() == 2 and all(x.dtype is inputs[0].dtype for x in inputs):
        return getattr(formulas, f"{activation}_16", formula)
    return formula
