"""Reads the linear layers whose work our operations can do, and bitsandbytes' weights in 4 bits.

It imports neither bitsandbytes nor accelerate. A function's x is the layer's input, or a tensor on
the same device, since what a layer does depends on that.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._core.ownership import is_ours
from ..._core.tensors import Tensors, are_plain, linear_dtype
from ..._host import modules
from ..._host.devices import hopper_processors
from ..._host.distributed import is_zero_3s_linear
from ..._quantized.four_bits import FourBits
from ..._runtime.backends import runs_triton
from ..trace.facts import is_torchs

# Up to this many, bitsandbytes may decode inside its own GEMM, so we call its layer.
FEW_TOKENS, _FEW_ON_HOPPER = 512, 64

# These are None if they had been patched before we were imported.
_LINEAR, _LINEAR_FORWARD = [f if is_torchs(f) else None for f in (F.linear, nn.Linear.forward)]

_QUANT_STATE = {"absmax", "shape", "code", "dtype", "blocksize", "quant_type"}
_QUANT_STATE |= {"offset", "state2", "nested"}
_BLOCKSIZES = [2**n for n in range(5, 13)]
_NOT_DECODED: tuple[FourBits | None, Tensors] = None, ()


def is_linear_class(kind: type) -> bool:
    """Whether a layer of that class may be one that is read here."""
    return getattr(kind, "forward", False) is _LINEAR_FORWARD or _is_4_bit_class(kind)


def _is_4_bit_class(kind: Any) -> bool:
    forward = getattr(kind, "forward", None)
    name = getattr(forward, "__module__", None), getattr(forward, "__qualname__", None)
    is_patched = hasattr(forward, "__wrapped__")
    return name == ("bitsandbytes.nn.modules", "Linear4bit.forward") and not is_patched


def _is_linear_patched() -> bool:
    return F.linear is not _LINEAR and not is_zero_3s_linear(F.linear)


def interception(module: nn.Module, x: Tensor) -> str:
    """What makes a call of the module more than its class's forward, or "" if nothing does."""
    if modules.is_bare(module):
        return ""
    if modules.has_hooks(module) and not modules.only_caches_parameters(module):
        return "hooks"
    if modules.has_accelerate_hook(module) and not modules.accelerate_is_idle(module, x.device):
        return "accelerate's hook, to offload it or to move its input"
    own = modules.instance_method(module, "forward")
    is_known = own is None or is_ours(own) or modules.is_kernelized(module)
    return "" if is_known else "a forward that has been replaced"


def plain_linear(module: Any, x: Tensor) -> Tensors:
    """Its weight and any bias, if a call of it is just `F.linear` with those. Otherwise nothing."""
    if getattr(type(module), "forward", False) is not _LINEAR_FORWARD or _is_linear_patched():
        return ()
    if interception(module, x) or "weight" not in modules.parameters(module):
        return ()
    weight, bias = module.weight, module.bias
    tensors = (weight,) if bias is None else (weight, bias)
    return tensors if are_plain(tensors) else ()


def is_bitsandbytes(module: Any, x: Tensor) -> bool:
    """Whether it is such a layer without hooks, whose call we know to have no side effects."""
    return type(module).__module__.startswith("bitsandbytes.") and not interception(module, x)


def four_bit_linear(module: Any, x: Tensor) -> tuple[FourBits | None, Tensors]:
    """The format of such a layer, and that format's tensors and any bias, if we decode it for x."""
    if is_dynamo_compiling() or type(x) is not Tensor or x.is_nested or not x.dim():
        return _NOT_DECODED
    tokens = x.shape[:-1].numel()
    if tokens <= min(FEW_TOKENS, _FEW_ON_HOPPER) or not _is_4_bit_class(type(module)):
        return _NOT_DECODED
    weight, bias, compute = module.weight, module.bias, module.compute_dtype
    # The layer's first call settles its dtype, and converts its bias for good.
    is_settled = module.compute_type_is_set and compute and (bias is None or bias.dtype is compute)
    if not is_settled:
        return _NOT_DECODED
    dtype, device = linear_dtype(compute, x.device), x.device
    is_rounded_once = compute in (dtype, torch.float32) and x.dtype in (dtype, torch.float32)
    if _is_linear_patched() or not (is_rounded_once and runs_triton(device, torch.uint8)):
        return _NOT_DECODED
    if tokens <= FEW_TOKENS and not hopper_processors(device):
        return _NOT_DECODED
    format, tensors = _four_bits(weight.data, getattr(weight, "quant_state", None), 2, dtype)
    return format, tensors if bias is None or format is None else (*tensors, bias)


def four_bit_stack(module: nn.Module, name: str) -> tuple[FourBits | None, Tensors]:
    """The format and its tensors, if bitsandbytes' parametrisation alone gives that parameter."""
    chains = modules.children(module).get("parametrizations", ())
    if name not in chains or len(chains[name]) != 1:
        return _NOT_DECODED
    chain, (decoder,) = chains[name], chains[name]
    kind = type(decoder).__module__, type(decoder).__name__
    if kind != ("bitsandbytes.nn.parametrize", "Bnb4bitParametrization"):
        return _NOT_DECODED
    if not (modules.is_bare(chain) and modules.is_bare(decoder)):
        return _NOT_DECODED
    return _four_bits(chain.original, decoder.quant_state, 3, None)


def _four_bits(
    packed: Tensor, state: Any, dims: int, dtype: torch.dtype | None
) -> tuple[FourBits | None, Tensors]:
    """For a weight with so many dimensions. Without a dtype, it is decoded to the state's own.

    Another public attribute in the state means another layout, such as the one for a CPU's
    inference. Other libraries leave private ones there, as Unsloth does.
    """
    others = getattr(state, "__dict__", {}).keys() ^ _QUANT_STATE
    if (others and not all([name.startswith("_") for name in others])) or len(state.shape) != dims:
        return _NOT_DECODED
    if state.quant_type not in ("nf4", "fp4") or state.blocksize not in _BLOCKSIZES:
        return _NOT_DECODED
    tensors: Tensors = (packed if packed.dtype is torch.uint8 else packed.view(torch.uint8),)
    tensors += (state.code, state.absmax)
    if state.nested:
        tensors += (state.state2.code, state.state2.absmax, state.offset)
    nested_blocksize = state.state2.blocksize if state.nested else 0
    format = FourBits(tuple(state.shape), dtype or state.dtype, state.blocksize, nested_blocksize)
    return format, tensors


def why_it_is_called(module: Any, x: Tensor) -> str:
    """The end of a sentence about the layer, or "" if we do its work on many tokens like x's."""
    if found := interception(module, x):
        return f"has {found}"
    if not _is_4_bit_class(type(module)):
        return "" if plain_linear(module, x) else "is not a plain linear layer"
    if not runs_triton(x.device, torch.uint8):
        return "has 4 bits, which we decode only with Triton"
    many = x.new_empty((), dtype=module.compute_dtype).expand(FEW_TOKENS + 1, 1)
    return "" if four_bit_linear(module, many)[0] else "has 4 bits that we do not decode"
