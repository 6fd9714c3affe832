"""`fuse` against eager at every size, in wall time, so that the host's share counts."""

from __future__ import annotations

import importlib
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Callable
from unittest import mock

import torch
from torch import Tensor, nn

from tests.oracles import fa

from .finetuning import block, block_variant, in_4_bits, with_lora
from .mlps import SIZES, listed_mlp, llama_mlp
from .models import Row, variant
from .speed import randn
from .timing import free_memory, interleaved, wall_time

TOKENS = (1, 16, 128, 512, 1024, 2048, 4096, 8192)
ROUNDS, CALLS = 15, 8
_, HIDDEN, WIDTH = SIZES[1]  # Qwen3-30B-A3B has the same hidden size.


def projection() -> nn.Module:
    """One linear layer, named like attention's so that `with_lora` adapts it."""
    layer = nn.Linear(HIDDEN, HIDDEN, False, "cuda", torch.bfloat16)
    return nn.Sequential(OrderedDict(q_proj=layer))


# For each setup, what builds its module, and whether it runs under autocast.
SETUPS: dict[str, tuple[Callable[[], nn.Module], bool]] = {
    "plain": (lambda: llama_mlp(HIDDEN, WIDTH), False),
    "no gate": (lambda: listed_mlp(HIDDEN, WIDTH, "tanh"), False),
    "LoRA": (lambda: with_lora(llama_mlp(HIDDEN, WIDTH)), True),
    "with dropout": (lambda: with_lora(llama_mlp(HIDDEN, WIDTH), 0.05), True),
    "no autocast": (lambda: with_lora(llama_mlp(HIDDEN, WIDTH)), False),
    "4 bits": (lambda: with_lora(in_4_bits(llama_mlp(HIDDEN, WIDTH))), True),
    "one layer": (lambda: with_lora(projection()), True),
    "experts": (lambda: block("Qwen3-30B-A3B"), False),
}


def times(
    module: nn.Module, ours: nn.Module, autocasts: bool, lengths: list[int], rounds: int
) -> Row:
    """Each contender's µs for "inference" and "training". Its calls take the lengths in turn."""
    leaf, grad = randn(1, max(lengths), HIDDEN).requires_grad_(), randn(1, max(lengths), HIDDEN)
    batches = [  # As in a model, they are no leaves.
        (leaf[:, :length], grad[:, :length]) for length in lengths
    ]
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def step(forward: nn.Module, turns: Iterator[tuple[Tensor, Tensor]]) -> None:
        x, out_grad = next(turns)
        with torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
            out = forward(x)
        if torch.is_grad_enabled():
            torch.autograd.grad(out, [x, *trained], out_grad)

    row = {}
    for mode, records in ("inference", False), ("training", True):
        forwards = {"eager": module, "ours": ours}
        steps = {name: partial(step, f, itertools.cycle(batches)) for name, f in forwards.items()}
        with torch.set_grad_enabled(records):
            row[mode] = interleaved({n: wall_time(s, CALLS) for n, s in steps.items()}, rounds)
    return row


def sweep(varies: bool) -> Iterator[Row]:
    """If it `varies`, each call of a round is a token shorter than the one before."""
    for case, (build, autocasts) in SETUPS.items():
        free_memory()
        module = build()
        ours = (block_variant if case == "experts" else variant)(module, "ours")
        rounds = ROUNDS * (4 if case == "plain" else 1)  # Its margin is close to the host's noise.
        for tokens in TOKENS[varies:]:
            lengths = [*range(tokens, tokens - (CALLS if varies else 1), -1)]
            yield {"case": case, "tokens": tokens} | times(module, ours, autocasts, lengths, rounds)


@contextmanager
def without_hopper_kernels() -> Iterator[None]:
    """The package then takes the routes that it would on an A100. Eager keeps its `grouped_mm`."""
    devices, binding, operation = (
        importlib.import_module(f"{fa.__name__}.{name}")
        for name in ("_host.devices", "_runtime.binding", "_runtime.operation")
    )

    def forget() -> None:
        devices.hopper_processors.cache_clear()
        for cache in binding.BINDINGS, *(each.plans for each in operation.OPERATIONS.values()):
            cache.entries.clear()

    with mock.patch.multiple(devices, OLDEST_GLUON=(999,), has_grouped_gemm=lambda *_: False):
        forget()
        yield
    forget()


ROUTES: dict[str, Any] = {"ours": nullcontext, "plain": without_hopper_kernels}


def floor() -> Iterator[Row]:
    return sweep(varies=False)


def floor_with_new_lengths() -> Iterator[Row]:
    return sweep(varies=True)


def floor_without_hopper() -> Iterator[Row]:
    with without_hopper_kernels():
        yield from sweep(varies=False)
