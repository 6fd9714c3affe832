"""Unsloth's LoRA kernels for the MLP and for attention, without the rest of that package.

`import unsloth` patches transformers for the whole process, which would change eager too. So its
kernels are loaded beneath empty packages. Install it with `pip install --no-deps unsloth`.
"""

from __future__ import annotations

import importlib
import importlib.util
import logging
import sys
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

from packaging.version import Version
from torch import Tensor, nn


@cache
def fast_lora() -> Any:
    spec = importlib.util.find_spec("unsloth")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("this benchmark needs `pip install --no-deps unsloth`")
    root = Path(spec.origin).parent
    stubs: dict[str, dict[str, Any]] = {
        "unsloth": {"__path__": [str(root)]},
        "unsloth.kernels": {"__path__": [str(root / "kernels")]},
        "unsloth_zoo": {"__path__": []},
        "unsloth_zoo.utils": {"Version": Version},
        "unsloth_zoo.log": {"logger": logging.getLogger("unsloth")},
        "unsloth_zoo.temporary_patches.common": {"torch_compile": lambda function: function},
    }
    for name, contents in stubs.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(contents)
    return importlib.import_module("unsloth.kernels.fast_lora")


class Projection(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def patch(layer: Any) -> None:
    """Give a decoder layer those kernels. The call of q_proj computes k and v too."""
    kernels, attention, results = fast_lora(), layer.self_attn, []  # type: Any, Any, list[Tensor]
    projections = SimpleNamespace(**dict(attention.named_children()))

    def query(x: Tensor) -> Tensor:
        results[:] = kernels.apply_lora_qkv(projections, x)
        return results.pop(0)

    attention.q_proj = Projection(query)
    attention.k_proj = attention.v_proj = Projection(lambda x: results.pop(0))
    attention.o_proj = Projection(partial(kernels.apply_lora_o, projections))
    layer.mlp.forward = partial(kernels.apply_lora_mlp_swiglu, layer.mlp)
