"""Checks that an MLP's tensors fit together. Errors use the names of `gated_mlp`'s arguments."""

from .._core import checks
from .._core.geometry import Dims
from .._core.tensors import Tensors, linear_dtype
from .._pointwise.forms import Flags
from .settings import MLP


def check_tensors(mlp: MLP, tensors: Tensors) -> None:
    plain = tensors
    if mlp.adapted or mlp.down_reducers:
        _check_adapters(mlp, tensors)
        down = mlp.down(tensors)
        plain = (*tensors[: mlp.reduced_index()], down.weight, *down.bias)
    _check_linears(mlp.biased, plain, bool(mlp.activation.spec.layout))


def _check_adapters(mlp: MLP, tensors: Tensors) -> None:
    """Only `fuse` passes adapters, and on an error it calls their layers, which raise their own."""
    down, adapters = mlp.down(tensors), tensors[mlp.reduced_index() : mlp.down_index()]
    fits = all([expander.shape[0] == tensors[1].shape[0] for expander in adapters[1:]])
    fits = fits and all([reducer.shape[1:] == down.weight.shape[1:] for reducer in down.reducers])
    if not (
        fits and all([expander.shape[0] == down.weight.shape[0] for expander in down.expander])
    ):
        raise ValueError("an adapter does not have the sizes of its projection")


def _check_linears(biased: Flags, tensors: Tensors, packed: bool) -> None:
    weights = ["gate_weight", "up_weight"][-len(biased) :]
    biases = [name.replace("weight", "bias") for name, flag in zip(weights, biased) if flag]
    names = ["x", *weights, *biases, "down_weight", "down_bias"]
    given, x = dict(zip(names, tensors)), tensors[0]
    for name, tensor in given.items():
        checks.floating(name, tensor)
        checks.device(name, tensor, x.device, "x")
        if linear_dtype(tensor.dtype, x.device) is not linear_dtype(x.dtype, x.device):
            raise TypeError(f"{name} must have the dtype of x, {x.dtype}, got {tensor.dtype}")
        if name.endswith("weight") and tensor.dim() != 2:
            raise ValueError(f"{name} must be a matrix, got shape {tuple(tensor.shape)}")
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension, got a 0-d tensor")
    if packed:
        checks.packed(names[1], tensors[1], 0)
    rows, outputs = tensors[1].shape[0], given.get("down_weight", x).shape[0]
    shape: Dims
    for name, tensor in list(given.items())[1:]:
        if name.startswith("down"):
            shape, source = (outputs, rows // 2 if packed else rows), names[1]
        else:
            shape, source = (rows, x.shape[-1]), "x" if name == names[1] else names[1]
        if name.endswith("bias"):
            shape, source = shape[:1], name.replace("bias", "weight")
        if tensor.shape != shape:
            raise ValueError(
                f"{name} must have shape {shape}, to match {source} of shape "
                f"{tuple(given[source].shape)}, got {tuple(tensor.shape)}"
            )
