"""kernels-src/jets.py in plain PyTorch, which torch can trace and differentiate."""

import torch
from torch import Tensor

from .._core.activations import ACTIVATIONS
from .._core.tensors import Tensors, widened
from .spec import JetSpec


def expression(spec: JetSpec, is_backward: bool, tensors: Tensors) -> Tensors:
    rows, width = tensors[0].shape
    planes = (spec.coordinates + 2, spec.points(rows), width)
    activation, bias = ACTIVATIONS[spec.activation], tensors[1 + is_backward :]
    jet = widened(tensors[0]).reshape(planes)
    z, summed, others, laplacian = _parts(spec, jet)
    z = z + bias[0] if bias else z
    first, second, *third = activation.derivatives(z, 2 + is_backward)
    squares = (summed * summed).sum(0)
    if is_backward:
        grad = widened(tensors[1]).reshape(planes)
        value_grad, summed_grad, others_grad, laplacian_grad = _parts(spec, grad)
        z_grad = (first * value_grad).addcmul(second, (jet[1:] * grad[1:]).sum(0))
        parts = [
            z_grad.addcmul(third[0] * laplacian_grad, squares),
            (first * summed_grad).addcmul(second * laplacian_grad, summed, value=2),
            first * others_grad,
            first * laplacian_grad,
        ]
    else:
        last = (first * laplacian).addcmul(second, squares)
        parts = [activation.value(z), first * summed, first * others, last]
    return (torch.cat(parts).view(rows, width).to(tensors[0].dtype),)


def _parts(spec: JetSpec, jet: Tensor) -> Tensors:
    return jet.split([1, spec.summed, spec.coordinates - spec.summed, 1])
