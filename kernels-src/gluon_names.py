"""The parts of Gluon that hopper.py uses, under the names that they have in Triton 3.9.

Gluon is Triton's lower-level language. Its names still move, so only this file imports it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

__all__ = [
    "TensorDescriptor",
    "async_load",
    "gl",
    "gluon",
    "mbarrier",
    "tma",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]
