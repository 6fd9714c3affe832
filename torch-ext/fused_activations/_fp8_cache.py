"""The FP8 cache: what a Function saves in place of its inputs, and what it gets back."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, is_grad_enabled

from ._backends import Backend, Inputs
from ._plans import run_on


def keep(backend: Backend, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [part for x in tensors for part in run_on(backend, "prepare_cache", (False,), (x,))]


def restore(backend: Backend, kept: Sequence[Tensor]) -> Inputs:
    """Call it in backward."""
    if is_grad_enabled():
        raise RuntimeError(
            "create_graph=True needs the exact input, but cache_quantized_input=True kept "
            "only an FP8 copy: turn the cache off to take higher derivatives"
        )
    pairs = zip(kept[::2], kept[1::2])
    return tuple([run_on(backend, "prepare_cache", (True,), pair)[0] for pair in pairs])
