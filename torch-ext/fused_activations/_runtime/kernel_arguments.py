"""The arguments that the Triton kernels of several operations take."""

from typing import Any

import triton.language as tl

from .._core.activations import ACTIVATIONS, parameter_value
from .._core.spec import NO_OPTIONS, Options, Spec
from .._core.tensors import Tensors, any_float64
from .._kernels import formulas


def given_options(spec: Spec) -> Options:
    return spec.options._replace(parameter=parameter_value(spec.activation, spec.options.parameter))


def options_used(spec: Spec) -> tuple[bool, ...]:
    """Which options a kernel reads. It always reads a parameter, so a new one compiles nothing."""
    options = spec.options
    used = {name: value != getattr(NO_OPTIONS, name) for name, value in options._asdict().items()}
    used["parameter"] = ACTIVATIONS[spec.activation].parameter is not None
    left_out = 0 if options.has_softcap() else 1 if options.has_value_clamp() else 3
    return tuple(used.values())[: len(used) - left_out]


def compute_type(tensors: Tensors) -> tl.dtype:
    return tl.float64 if any_float64(tensors) else tl.float32


def formula_for(activation: str, tensors: Tensors) -> Any:
    """The activation's formula, in its cheaper 16-bit version where there is one that applies."""
    formula = getattr(formulas, activation)
    if tensors[0].element_size() == 2 and all(x.dtype is tensors[0].dtype for x in tensors):
        return getattr(formulas, f"{activation}_16", formula)
    return formula
