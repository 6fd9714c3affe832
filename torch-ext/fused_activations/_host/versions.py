"""The releases of torch and Triton that the package supports, and those whose insides it knows."""

import re

import torch

Release = tuple[int, ...]

OLDEST_TORCH = (2, 8)
OLDEST_TRITON = (3, 4)
OLDEST_FLOAT64_DOT = (3, 6)  # Triton 3.4 has no `tl.dot` of float64.
OLDEST_GLUON = (3, 6)  # The Hopper GEMM needs this release of Triton.
# Before this torch, `grouped_mm` on Blackwell leaves an empty group's result unwritten.
OLDEST_BLACKWELL_GROUPS = (2, 11)

# Later releases work too. They get public calls in place of the shortcuts that depend on how a
# release behaves inside, which no lookup of a name could confirm.
NEWEST_KNOWN_TORCH = (2, 16)
NEWEST_KNOWN_TRITON = (3, 9)


def release(version: str) -> Release:
    """The major and minor numbers of a version string."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def dotted(numbers: Release) -> str:
    return ".".join(map(str, numbers))


if release(torch.__version__) < OLDEST_TORCH:
    raise ImportError(
        f"fused-activations needs torch {dotted(OLDEST_TORCH)} or later, found {torch.__version__}"
    )

IS_KNOWN_TORCH = release(torch.__version__) <= NEWEST_KNOWN_TORCH
