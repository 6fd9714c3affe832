"""The arguments that the Triton kernels of several operations take."""

from typing import Any

import triton.language as tl

from .._core.spec import NO_OPTIONS, Options
from .._core.tensors import Tensors, any_float64
from .._kernels import formulas


def options_used(options: Options) -> tuple[bool, ...]:
    return tuple(given != default for given, default in zip(options, NO_OPTIONS))


def compute_type(tensors: Tensors) -> tl.dtype:
    return tl.float64 if any_float64(tensors) else tl.float32


def formula_for(activation: str, tensors: Tensors) -> Any:
    """The activation's formula, in its cheaper 16-bit version where there is one that applies."""
    formula = getattr(formulas, activation)
    if tensors[0].element_size() == 2 and all(x.dtype is tensors[0].dtype for x in tensors):
        return getattr(formulas, f"{activation}_16", formula)
    return formula
