"""What a layer of experts and its steps compute, and whether its tensors fit together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.geometry import Dims, Layout, row_major
from .._core.portable import portable
from .._core.spec import Spec
from .._core.tensors import Tensors, linear_dtype
from .._mlp.settings import Keep
from .._pointwise import forms
from .._pointwise.forms import Form
from .._quantized.four_bits import FourBits

# A call's first tensors. Any biases follow, then what 4-bit weights need, and then any adapters.
X, INDEX, WEIGHTS, UP, DOWN = range(5)
# Those of a grouped GEMM.
WEIGHT, ROWS, ENDS, ORDER, POSITION, NARROW, FACTOR = range(7)

NARROW_WIDTH = 64  # Up to this width, as with LoRA's rank, a GEMM's time is all in reading rows.

_INDICES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_DIMENSIONS = {
    "x": ("tokens", "hidden"),
    "index": ("tokens", "choices"),
    "weights": ("tokens", "choices"),
    "gate_up_weight": ("experts", "2 · intermediate", "hidden"),
    "down_weight": ("experts", "outputs", "intermediate"),
    "gate_up_bias": ("experts", "2 · intermediate"),
    "down_bias": ("experts", "outputs"),
}


@portable
class Stack(NamedTuple):
    """One projection of all the experts. Each number is a tensor's index, or 0 if there is none.

    The weight is [experts, outputs, inputs], lora_A is [experts, rank, inputs], and lora_B is
    [experts, outputs, rank]. If it `is_transposed`, all three are given with the last two swapped.
    """

    weight: int
    bias: int
    is_transposed: bool
    format: FourBits | None  # With one, the weight is its bytes,
    scales: tuple[int, ...]  # and these are its other tensors.
    lora_A: int
    lora_B: int

    def oriented(self, stack: Tensor) -> Tensor:
        return stack.mT if self.is_transposed else stack

    def like_weight(self, tensors: Tensors) -> Tensor:
        """A tensor with the shape and dtype of the decoded, oriented weight."""
        weight, format = tensors[self.weight], self.format
        if format is not None:
            weight = weight.new_empty((), dtype=format.dtype).expand(format.shape)
        return self.oriented(weight)


@portable
class Experts(NamedTuple):
    activation: Form  # If it is gated, `up` is the packed projection of gate and up.
    up: Stack
    down: Stack
    keep: Keep

    def names(self) -> list[str]:
        """Those of the tensors up to the biases, as `gated_experts` has them."""
        given = (True,) * 5 + (self.up.bias > 0, self.down.bias > 0)
        return [name for name, flag in zip(_DIMENSIONS, given) if flag]


def lay_out(
    spec: Spec,
    keep: Keep,
    biased: Sequence[bool],
    is_transposed: bool = False,
    formats: Sequence[FourBits | None] = (None, None),
    adapted: Sequence[bool] = (False, False),
) -> Experts:
    """Number the tensors. Each sequence has an item for the up and for the down projection."""
    counts = [0 if format is None else format.tensor_count() - 1 for format in formats]
    scales = DOWN + 1 + biased[0] + biased[1]
    lora = scales + counts[0] + counts[1]
    stacks = []
    for i in 0, 1:
        bias = DOWN + 1 + i * biased[0] if biased[i] else 0
        own = tuple([scales + i * counts[0] + n for n in range(counts[i])])
        lora_A = lora + 2 * i * adapted[0] if adapted[i] else 0
        lora_B = lora_A + 1 if adapted[i] else 0
        stacks.append(Stack(UP + i, bias, is_transposed, formats[i], own, lora_A, lora_B))
    return Experts(forms.initial(spec, 1), stacks[0], stacks[1], keep)


def misfit(experts: Experts, tensors: Tensors) -> Exception | None:
    """The error to raise if they do not suit each other. All but the index must be floating."""
    x, sizes = tensors[X], {}  # type: torch.Tensor, dict[str, int]
    stacks = experts.up.like_weight(tensors), experts.down.like_weight(tensors)
    for name, tensor in zip(experts.names(), (*tensors[:UP], *stacks, *tensors[DOWN + 1 :])):
        if tensor.device != x.device:
            return ValueError(f"{name} must be on x's device, {x.device}, got {tensor.device}")
        if name == "index" and tensor.dtype not in _INDICES:
            return TypeError(
                f"index must be int64, int32, int16, int8 or uint8, got {tensor.dtype}"
            )
        differs = linear_dtype(tensor.dtype, x.device) is not linear_dtype(x.dtype, x.device)
        if differs and name not in ("index", "weights"):
            return TypeError(f"{name} must have the dtype of x, {x.dtype}, got {tensor.dtype}")
        words, shape = _DIMENSIONS[name], tuple(tensor.shape)
        pairs = list(zip(words, shape))
        if len(shape) != len(words) or any(
            [word in sizes and sizes[word] != n for word, n in pairs]
        ):
            known = [f"{word} = {sizes[word]}" if word in sizes else word for word in words]
            return ValueError(f"{name} must have shape [{', '.join(known)}], got {shape}")
        sizes.update(pairs)
        if name == "gate_up_weight":
            if experts.activation.gated and shape[1] % 2:
                return ValueError(f"{name} must have an even size along dim 1, got shape {shape}")
            sizes["intermediate"] = shape[1] // 2 if experts.activation.gated else shape[1]
    return None


@portable
class RowSettings(NamedTuple):
    activation: Form
    biased: bool
    is_backward: bool = False
    overwrites: bool = False  # Whether backward may write over the projection and the gradient.


@portable
class Gemm(NamedTuple):
    """The rows of expert e times `weight[e].T`.

    If it `is_adapted`, the tensors `narrow` and `factor` follow the routing, and it adds their
    GEMM. With an `activation`, the result goes to `ACTIVATE_ROWS`, as the projection in forward and
    as the incoming gradient in backward. The routing weights then come next, and in backward the
    projection. The results are that step's, and then in forward the projection. The last one is
    left out unless it `gives_all`.
    """

    gathers: bool  # Whether it is given the tokens in place of the rows.
    is_adapted: bool = False
    activation: RowSettings | None = None
    gives_all: bool = True

    def is_backward(self) -> bool:
        return self.activation is not None and self.activation.is_backward

    def width(self, weight: Tensor) -> int:
        """That of the result, or with an activation that of `hidden`."""
        is_packed = self.activation is not None and self.activation.activation.gated
        return weight.shape[1] // 2 if is_packed and not self.is_backward() else weight.shape[1]

    def layouts(self, slots: Dims, tensors: Tensors) -> list[Layout]:
        """Those of the results. `slots` is the shape of `position`."""
        rows, weight = slots[0] * slots[1], tensors[WEIGHT]
        result = row_major((rows, self.width(weight)), weight.dtype)
        if self.activation is None:
            return [result]
        if not self.is_backward():
            return [result, row_major((rows, weight.shape[1]), weight.dtype)][: 1 + self.gives_all]
        weights, projection = tensors[-2:]
        grads = [
            row_major(slots, weights.dtype),
            row_major((rows, projection.shape[1]), weight.dtype),
        ]
        return grads + [result] * self.gives_all
