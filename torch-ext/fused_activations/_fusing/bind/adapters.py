"""Runs an MLP or a layer that has LoRA adapters: it reads and joins them, and draws their masks.

LoRA's scaling and dropout's factor are multiplied into lora_A as it is joined. In float16 the
scaling is not, because there it could overflow a value that peft's order of steps keeps finite.

A single layer with one small adapter needs no joining, so its kernels apply both factors. They read
peft's own matrices, unless backward needs copies: see `WithAdapters.run`.
"""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import CheckpointError

from ..._core.tensors import Run, Tensors, are_plain, as_dtype, autocast_dtype, linear_dtype
from ..._host.checkpointing import Region, current_region, saved_tensor_hooks
from ..._mlp import tiles
from ..._mlp.adapters import RANK_STEP, Copies, Joined, Part
from ..._mlp.low_rank import SMALL_RANK
from ..._mlp.masks import draw_mask, draw_packed_mask
from ..._mlp.passes import LORA_LINEAR, WHOLE_MLP
from ..._mlp.settings import MLP, Group, Keep, Linear, like_decoded
from ..._runtime.cache import Cache
from ..._runtime.modes import EAGER, Mode, describe
from ..peers import lora
from ..peers.lora import Adapter, Layer, Site

_REMEMBERED = 8  # A module keeps the guards for this many states of its adapters.
# A model's layers share their guards, which then stay in the processor's cache.
_guards: Cache[tuple[tuple[Layer, ...], Any]] = Cache(256)


class Reader:
    """Reads the projections at one place in a program, through a guard if their state is known."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._known: tuple[tuple[tuple[Layer, ...], Any], ...] = ()
        self._seen: deque[tuple[Layer, ...]] = deque(maxlen=_REMEMBERED)

    def read(self, x: Any, *layers: Any) -> tuple[tuple[Layer, ...], Tensors]:
        """What `lora.read` gives."""
        if is_dynamo_compiling():
            return lora.read(layers, x, self._site)
        for states, gather in self._known:  # noqa: B007
            if (tensors := gather(x, *layers)) is not False:
                break
        else:
            states, tensors = lora.read(layers, x, self._site)
            # Writing a guard is slow, so it waits until a state has come back.
            if states and states in self._seen:
                key = self._site, states, *map(type, layers)
                known = _guards.get(key)
                if known is None or known[1](x, *layers) is False:
                    known = _guards.put(
                        key, (states, lora.write_guard(layers, x, self._site, states))
                    )
                self._known = (known, *self._known[: _REMEMBERED - 1])
            self._seen.append(states)
        if is_grad_enabled() and saved_tensor_hooks() and (region := current_region()):
            return self._as_in_forward(region, layers, states, tensors)
        return states, tensors

    def _as_in_forward(
        self, region: Region, layers: tuple[Any, ...], states: tuple[Layer, ...], tensors: Tensors
    ) -> tuple[tuple[Layer, ...], Tensors]:
        """A hook or an adapter may have come or gone since a checkpoint's forward.

        Its route must be taken again. The checkpoint itself cannot tell, because we pad the ranks.
        """
        layers = tuple([layer for layer in layers if lora.is_lora_layer(type(layer))])
        shapes = [x.shape for x in tensors]
        now = states, tensors, [layer.merged for layer in layers], shapes
        old_states, old_tensors, old_merged, old_shapes = region.as_in_forward(self, now)
        if (old_states, old_shapes) == (states, shapes):
            return states, tensors
        # If only the down layer is ours, gate and up have already run with any new adapters. Their
        # shapes being the same, the checkpoint would not notice, and the gradient would mix both.
        old, new = ([a for each in own for a in each.adapters] for own in (old_states, states))
        if old != new and old_shapes == shapes and self._site is Site.PROJECTIONS:
            raise CheckpointError("a LoRA layer's adapters have been switched since its forward")
        for layer, was_merged in zip(layers, old_merged) if old_states else ():
            if was_merged != layer.merged:
                if not (layer.merged and layer.disable_adapters):
                    raise CheckpointError(
                        "a LoRA layer has been merged or unmerged since its forward"
                    )
                layer.unmerge()  # A disabled layer's own forward does so.
        return old_states, old_tensors


class _Placed(NamedTuple):
    adapter: Adapter
    place: int  # That of its lora_A among the tensors. lora_B and any bias follow.


def _place(mlp: MLP, layers: tuple[Layer, ...]) -> list[list[_Placed]]:
    """Each layer's adapters, whose tensors follow the inputs and all the base layers' tensors."""
    index, placed = mlp.input_count() + sum([layer.base for layer in layers]), []  # type: int, Any
    for layer in layers:
        placed.append([])
        for adapter in layer.adapters:
            placed[-1].append(_Placed(adapter, index))
            index += 2 + adapter.is_biased
    return placed


def _casts_input(adapter: Adapter, device: torch.device) -> bool:
    return adapter.casts_under_autocast if autocast_dtype(device) else adapter.casts


def saves_its_input(mlp: MLP, layers: tuple[Layer, ...], tensors: Tensors) -> bool:
    """Whether the first layers' own code saves x itself, unless autocast converts it."""
    x, first = tensors[0], _place(mlp, layers)[: len(mlp.first.layers)]
    weights = [tensors[i] for i in mlp.first.weights()]
    for adapter, index in [each for adapters in first for each in adapters]:
        is_cast = _casts_input(adapter, x.device) and tensors[index].dtype is not x.dtype
        weights += [] if is_cast or adapter.dropout > 0 else [tensors[index]]
    return any([weight.requires_grad for weight in weights])


def obstacle_to_adapters(mlp: MLP, layers: tuple[Layer, ...], tensors: Tensors) -> bool:
    """Whether peft would treat the adapters in a way that we cannot match, or would raise."""
    x, up = tensors[0], tensors[0 if mlp.first.layers else mlp.input_count() - 1]
    if not are_plain(tensors) or describe(tensors)[0] not in (EAGER, Mode.COMPILE):
        return True
    if x.dim() == 0 or x.shape != up.shape or x.dtype is not up.dtype:
        return True
    placed, device = _place(mlp, layers), x.device
    dtypes = [linear_dtype(tensors[each[0].place].dtype, device) for each in placed if each]
    # Without peft's cast, x must suit lora_A. If x has the other 16-bit dtype than autocast's, peft
    # would also widen the result to float32.
    needs_no_cast = linear_dtype(x.dtype, device) is dtypes[0]
    needs_no_cast = needs_no_cast and x.dtype in (dtypes[0], torch.float32)
    # The mask that dropout draws depends on its input's strides, and on a GPU on its alignment.
    is_dense = x.is_contiguous() and (is_dynamo_compiling() or x.data_ptr() % 16 == 0)
    for linear, adapters in zip(mlp.first.layers + mlp.down.layers, placed):
        for adapter, index in adapters:
            A, B = tensors[index : index + 2]
            # A base layer that is called would object to sizes that do not suit its adapters.
            shape = tensors[linear.weight].shape if linear.weight else (*B.shape[:1], *A.shape[1:])
            if A.dim() != 2 or (A.shape[1], *B.shape) != (shape[-1], shape[0], A.shape[0]):
                return True
            kinds = [(y.device, linear_dtype(y.dtype, device)) for y in (A, B)]
            if kinds != [(device, dtypes[0])] * 2:
                return True
            if not (_casts_input(adapter, device) or needs_no_cast):
                return True
            if dtypes[0] is torch.float16 and adapter.scaling != adapters[0].adapter.scaling:
                return True
            if adapter.dropout > 0 and not is_dense:
                return True
    return False


class WithAdapters:
    """Its `run` takes the tensors that `lora.read` gives.

    The MLP gets the inputs and the base layers' tensors, and then the masks, the sums of the
    biases, and the joined matrices.
    """

    def __init__(
        self,
        mlp: MLP,
        layers: tuple[Layer, ...],
        up_first: bool,
        copies_x: bool,
        tensors: Tensors,
        is_bound: bool,
    ) -> None:
        placed, count = _place(mlp, layers), len(mlp.first.layers)
        self._start = start = next(each[0].place for each in placed if each)
        self._device = device = tensors[0].device
        self._dtype = linear_dtype(tensors[start].dtype, device)
        tensors = like_decoded(mlp, tensors)

        # Masks are drawn in the order in which the layers would draw them.
        self._draws: list[Any] = []
        masks: dict[int, int] = {}  # For an adapter's index, that of its mask.
        order = [*range(count)][:: -1 if up_first else 1] + [*range(count, len(placed))]
        for position in order:
            is_down = position == count
            given = tensors[mlp.input_count() - 1 if is_down else 0].dtype
            if is_down and mlp.first.weights() and not mlp.first.encoded():
                given = linear_dtype(given, device)
            draw: Any = draw_mask
            if is_down and mlp.keep is Keep.INPUT:
                draw = partial(draw_packed_mask, tiles.TILE_TOKENS)
            for adapter, index in placed[position]:
                if adapter.dropout > 0:
                    masks[index] = start + len(self._draws)
                    dtype = tensors[index].dtype if _casts_input(adapter, device) else given
                    self._draws.append((draw, tensors[index].shape[1], adapter.dropout, dtype))

        self._biases: list[Any] = []  # For each sum, its dtype, and each term's index and factor.
        pairs = zip(mlp.first.layers + mlp.down.layers, placed)
        linears = [self._with_bias(linear, adapters, tensors) for linear, adapters in pairs]
        (adapter, index), *others = [each for adapters in placed for each in adapters]
        self._is_one_small_adapter = not (mlp.activation or others or adapter.is_biased) and (
            len(tensors[index]) <= SMALL_RANK
            and not (self._dtype is torch.float16 and adapter.dropout > 0)
        )
        # Whether peft's own code saves both matrices themselves, and not converted copies.
        self._peft_saves_originals = tensors[0].requires_grad and (
            tensors[index].dtype is tensors[index + 1].dtype is self._dtype
        )
        self._matrices: list[Joined] = []
        first = self._join(linears[:count], placed[:count], masks, tensors)
        down = self._join(linears[count:], placed[count:], masks, tensors)
        self._mlp, self._is_bound = MLP(mlp.activation, mlp.keep, first, down), is_bound
        self._copies = Copies(copies_x, tuple(self._matrices), len(tensors) - start)
        self._runs: dict[bool, Run] = {}  # One that joins the matrices, and one that does not.

    def _with_bias(self, linear: Linear, adapters: list[_Placed], tensors: Tensors) -> Linear:
        terms = [(index + 2, adapter.scaling) for adapter, index in adapters if adapter.is_biased]
        if not terms:
            return linear
        dtype = tensors[linear.weight].dtype if linear.weight else self._dtype
        terms += [(linear.bias, 1)] if linear.bias else []
        self._biases.append((linear_dtype(dtype, self._device), terms))
        return Linear(linear.weight, self._last_before_matrices(), 0, 1, linear.base, linear.format)

    def _last_before_matrices(self) -> int:
        """The index of the last base tensor, mask or sum of biases so far."""
        return self._start + len(self._draws) + len(self._biases) - 1

    def _join(
        self,
        layers: list[Linear],
        placed: list[list[_Placed]],
        masks: dict[int, int],
        tensors: Tensors,
    ) -> Group:
        """The layers with their lora_Bs, and one lora_A for all, or with dropout one for each."""
        if not any(placed):
            return Group(tuple(layers))
        is_folded, linears, parts_of_A = self._dtype is not torch.float16, [], []

        def part(index: int, factor: float = 1.0) -> Part:
            rows, columns = tensors[index].shape
            return Part(index - self._start, (rows, columns), tensors[index].dtype, factor)

        def add(dim: int, parts: list[Part]) -> int:
            self._matrices.append(Joined(dim, self._dtype, tuple(parts)))
            return self._last_before_matrices() + len(self._matrices)

        for linear, adapters in zip(layers, placed):
            parts_of_B = [part(index + 1) for _, index in adapters]
            for (_, scaling, dropout, *_), index in adapters:
                factor = (scaling if is_folded else 1) / (1 - dropout)
                parts_of_A.append((index, part(index, 1 if self._is_one_small_adapter else factor)))
            if not adapters:  # Its sibling has a LoRA term, so it needs one too.
                outputs, inputs = tensors[linear.weight].shape
                parts_of_A.append((0, Part(None, (RANK_STEP, inputs), self._dtype)))
                parts_of_B = [Part(None, (outputs, RANK_STEP), self._dtype)]
            scaling = 1 if is_folded or not adapters else adapters[0].adapter.scaling
            if self._is_one_small_adapter:
                scaling = adapters[0].adapter.scaling / (1 - adapters[0].adapter.dropout)
            lora_B = add(1, parts_of_B)
            weight, bias, _, _, base, format = linear  # torch 2.8 cannot compile `_replace`.
            linears.append(Linear(weight, bias, lora_B, scaling, base, format))
        if not any([index in masks for index, _ in parts_of_A]):
            return Group(tuple(linears), (add(0, [each for _, each in parts_of_A]),))
        lora_A = tuple([add(0, [each]) for _, each in parts_of_A])
        return Group(tuple(linears), lora_A, tuple([masks.get(i, 0) for i, _ in parts_of_A]))

    def run(self, tensors: Tensors) -> Tensors:
        operands = tensors[: self._start]
        for draw, width, p, dtype in self._draws:
            operands += (draw(tensors[0].shape[:-1].numel(), width, p, dtype, self._device),)
        for dtype, terms in self._biases:
            total: Any = sum([tensors[index] * factor for index, factor in terms])
            operands += (as_dtype(total, dtype),)
        # Where peft saves copies we must too, since an optimiser may step before backward. Under a
        # checkpoint that is of no use, because the recomputation reads the matrices afresh.
        skips_join = self._is_one_small_adapter and (
            self._peft_saves_originals or not is_grad_enabled() or current_region() is not None
        )
        # The passes take lora_B before lora_A.
        operands += (tensors[-1], tensors[-2]) if skips_join else tensors[self._start :]
        if skips_join not in self._runs:
            operation = WHOLE_MLP if self._mlp.activation else LORA_LINEAR
            copies = Copies(self._copies.x) if skips_join else self._copies
            self._runs[skips_join] = operation.bind(self._mlp, operands, self._is_bound, copies)
        return self._runs[skips_join](operands)
