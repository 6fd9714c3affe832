"""What an MLP computes, and where each of its tensors is among those of a call.

The first tensors are the inputs: x and any base layers' results, or else the projections. All the
others are found by their indices, where 0 stands for one that does not exist.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from .._core import checks, geometry
from .._core.geometry import Dims, View
from .._core.portable import portable
from .._core.spec import Spec
from .._core.tensors import Tensors, linear_dtype
from .._pointwise import forms
from .._pointwise.forms import Form
from .._quantized.four_bits import FourBits


@portable
class Keep(str, Enum):
    """Which tensors of the intermediate width backward keeps. As strings, they hash quickly."""

    PROJECTIONS = "projections"
    FP8 = "fp8"
    INPUT = "input"


_KEEPS = {keep.value: keep for keep in Keep}


def read_keep(keep: str) -> Keep:
    return _KEEPS[checks.choice("keep", keep, _KEEPS)]


@portable
class Linear(NamedTuple):
    """x·Wᵀ + bias + scaling·xA·Bᵀ, where xA is this layer's columns of its group's x·Aᵀ.

    If its base layer was called as a module, `base` is that result, in place of the first terms.
    If it has a `format`, `weight` is the first of the tensors from which W is decoded.
    """

    weight: int = 0
    bias: int = 0
    lora_B: int = 0
    scaling: float = 1
    base: int = 0
    format: FourBits | None = None

    def encoded(self) -> list[int]:
        return (
            [*range(self.weight, self.weight + self.format.tensor_count())] if self.format else []
        )

    def outputs(self, tensors: Tensors) -> int:
        if self.format:
            return self.format.shape[0]
        if self.base:
            return tensors[self.base].shape[-1]
        return tensors[self.weight or self.lora_B].shape[0]


@portable
class Group(NamedTuple):
    """Linear layers that read the same input: gate and up, or down alone.

    Either all or none of them have a `lora_B`. The results of the `lora_A`s, side by side, have the
    columns for one layer after another. With dropout, `masks` has an index for each `lora_A`.
    """

    layers: tuple[Linear, ...] = ()
    lora_A: tuple[int, ...] = ()
    masks: tuple[int, ...] = ()

    def weights(self) -> list[int]:
        return [layer.weight for layer in self.layers if layer.weight]

    def encoded(self) -> list[int]:
        """The tensors of its 4-bit weights. Either all or none of an MLP's weights are such."""
        return [index for layer in self.layers for index in layer.encoded()]

    def as_decoded(self) -> Group:
        """The same layers, for tensors in which each 4-bit weight has been decoded."""
        layers = tuple([layer._replace(format=None) for layer in self.layers])
        return Group(layers, self.lora_A, self.masks)

    def adapters(self) -> list[int]:
        return [*self.lora_A, *[layer.lora_B for layer in self.layers if layer.lora_B]]

    def parameters(self) -> list[int]:
        biases = [layer.bias for layer in self.layers if layer.bias]
        return self.weights() + biases + self.adapters()


@portable
class MLP(NamedTuple):
    """There is one projection if the activation is packed or not gated, and otherwise two.

    Without `first` layers the call is given the projections. Without a `down` layer its result is
    `hidden`, the activation's value. If that layer has LoRA but no weight, the results are the LoRA
    term and `hidden`. Only an MLP that has all its weights can keep just its input.

    Without an `activation` it is only its one `first` layer.
    """

    activation: Any  # A `Form`, or None.
    keep: Keep
    first: Group
    down: Group

    def input_count(self) -> int:
        if not self.first.layers:
            return len(self.activation.operand_counts)
        return 1 + sum([layer.base > 0 for layer in self.first.layers])

    def hidden_shape(self, tensors: Tensors) -> Dims:
        if not self.first.layers:
            return forms.value_shape(self.activation, tensors[: self.input_count()])
        return (*tensors[0].shape[:-1], Projecting(self.activation, self.first).width(tensors))


@portable
class Projecting(NamedTuple):
    """The first half of an MLP. Its tensors are the MLP's, and then any xA."""

    activation: Form
    group: Group
    keeps: bool = False  # Whether the projections are results too, after `hidden`.
    is_converted: bool = False  # Whether autocast has converted a weight.

    def width(self, tensors: Tensors) -> int:
        rows = self.group.layers[0].outputs(tensors)
        return rows // 2 if self.activation.spec.layout else rows

    def views(self, tensors: Tensors) -> tuple[list[View], tuple[int, ...]]:
        """What a kernel reads, and for gate and for up its bias's place among that, or 0.

        It reads x and the weights, then any xA and the lora_Bs, and then the biases. A packed layer
        gives a view of each half.
        """
        spec, layers = self.activation.spec._replace(dim=0), self.group.layers

        def halves(indices: list[int]) -> list[View]:
            if not spec.layout:
                return [View(i) for i in indices if i]
            pairs = [
                geometry.halves(spec, i, tensors[i].shape, tensors[i].stride())[1]
                for i in indices
                if i
            ]
            return [view for pair in pairs for view in pair]

        views = [View(0), *halves(self.group.weights())]
        if self.group.lora_A:
            views += [View(len(tensors) - 1), *halves([layer.lora_B for layer in layers])]
        biased = [layer.bias > 0 for layer in layers] * (2 if spec.layout else 1)
        places = [len(views) + sum(biased[:i]) if flag else 0 for i, flag in enumerate(biased)]
        return views + halves([layer.bias for layer in layers]), tuple(places)


def lay_out(
    spec: Spec | None,
    keep: Keep,
    given: int,
    first: Sequence[int],
    down: Sequence[int],
    formats: Sequence[FourBits | None] = (),
) -> MLP:
    """An MLP without LoRA, whose tensors are the inputs and then each layer's weight and any bias.

    Args:
        given: The number of projections that the call is given, or 0 if it is given x.
        first: For each layer before the activation, how many tensors it has.
        down: The same for the layer after it, if there is one.
        formats: Each layer's, if any has its weight in 4 bits.
    """
    index, layers = max(given, 1), []
    for i, count in enumerate((*first, *down)):
        format = formats[i] if formats else None
        size = format.tensor_count() if format else 1
        bias = index + size if count > size else 0
        layers.append(Linear(index if count else 0, bias, 0, 1, 0, format))
        index += count
    if keep is Keep.INPUT and not (first and any(down)):
        keep = Keep.PROJECTIONS
    groups = Group(tuple(layers[: len(first)])), Group(tuple(layers[len(first) :]))
    return MLP(spec and forms.initial(spec, given or len(first)), keep, *groups)


def like_decoded(mlp: MLP, tensors: Tensors) -> Tensors:
    """The tensors, with a matrix of the right shape and dtype in place of each 4-bit weight."""
    examples = list(tensors)
    for weight, *_, format in mlp.first.layers + mlp.down.layers:
        if format:
            examples[weight] = (
                tensors[weight].new_empty((), dtype=format.dtype).expand(format.shape)
            )
    return tuple(examples)


def named_parameters(mlp: MLP) -> dict[str, int]:
    """The index of each weight and bias, by the name that it has in the public calls."""
    prefixes = ["gate_", "up_"][-len(mlp.first.layers) :] + ["down_"] if mlp.first.layers else [""]
    layers = list(zip(prefixes, mlp.first.layers + mlp.down.layers))
    weights = {f"{prefix}weight": layer.weight for prefix, layer in layers if layer.weight}
    return weights | {f"{prefix}bias": layer.bias for prefix, layer in layers if layer.bias}


def misfit(mlp: MLP, tensors: Tensors) -> Exception | None:
    """The error to raise if the weights and biases do not suit the inputs and each other.

    All must be floating-point tensors, and any projections must be valid inputs of the activation.
    """
    x, indices = tensors[0], named_parameters(mlp)
    source, dtype = "x", x.dtype
    if not mlp.first.layers:
        source, dtype = "gate · up", mlp.activation.product_dtype(tensors)
    for name, index in indices.items():
        tensor = tensors[index]
        if tensor.device != x.device:
            return ValueError(
                f"{name} must be on {source}'s device, {x.device}, got {tensor.device}"
            )
        if linear_dtype(tensor.dtype, x.device) is not linear_dtype(dtype, x.device):
            return TypeError(f"{name} must have the dtype of {source}, {dtype}, got {tensor.dtype}")
    if not indices:
        return None
    return (_misshapen_layers if mlp.first.layers else _misshapen_down)(mlp, tensors, indices)


def _misshapen_layers(mlp: MLP, tensors: Tensors, indices: dict[str, int]) -> ValueError | None:
    x, first = tensors[0], next(iter(indices))
    for name, index in indices.items():
        if name.endswith("weight") and tensors[index].dim() != 2:
            return ValueError(f"{name} must be a matrix, got shape {tuple(tensors[index].shape)}")
    if x.dim() == 0:
        return ValueError("x must have at least one dimension, got a 0-d tensor")
    rows = tensors[1].shape[0]
    if mlp.activation and mlp.activation.spec.layout and rows % 2:
        return ValueError(f"{first} must have an even number of rows, got {rows}")
    for name, index in indices.items():
        shape: Dims = (rows, x.shape[-1])
        source = "x" if name == first else first
        if name == "down_weight":
            shape = (tensors[index].shape[0], mlp.hidden_shape(tensors)[-1])
        elif name.endswith("bias"):
            source = name.replace("bias", "weight")
            shape = (tensors[indices[source]].shape[0],)
        if tensors[index].shape != shape:
            return ValueError(
                f"{name} must have shape {shape}, to match {source} of shape "
                f"{tuple(tensors[indices.get(source, 0)].shape)}, got {tuple(tensors[index].shape)}"
            )
    return None


def _misshapen_down(mlp: MLP, tensors: Tensors, indices: dict[str, int]) -> ValueError | None:
    shape, (weight, *bias) = mlp.hidden_shape(tensors), [tensors[i] for i in indices.values()]
    if not shape or weight.dim() != 2 or weight.shape[1] != shape[-1]:
        return ValueError(
            f"weight must have shape [outputs, the last size of gate · up], "
            f"got {tuple(weight.shape)} for a product of shape {shape}"
        )
    if bias and bias[0].shape != weight.shape[:1]:
        return ValueError(f"bias must have shape ({weight.shape[0]},), got {tuple(bias[0].shape)}")
    return None
