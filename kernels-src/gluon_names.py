"""The parts of Gluon that the Hopper kernels use, under the names that they have in Triton 3.9.

Gluon is Triton's lower-level language. Its names still move, so only this file imports it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
# This takes a tensor of pointers, and fills with zeros where its mask is false.
async_gather = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

__all__ = [
    "TensorDescriptor",
    "async_copy",
    "async_gather",
    "async_load",
    "fence_async_shared",
    "gl",
    "gluon",
    "mbarrier",
    "tma",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]
