"""Looks up private names, and warns once if the installed torch or Triton lacks any."""

import pkgutil
import warnings
from typing import Any

MISSING: list[str] = []  # `python -m fused_activations` prints these.


def find(name: str) -> Any:
    """The object that "module:attribute" names, or None if this release does not have it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        report_missing(name.replace(":", "."))
        return None


def report_missing(name: str) -> None:
    if name in MISSING:
        return
    MISSING.append(name)
    if len(MISSING) == 1:
        warnings.warn(
            f"fused-activations does not find {name} in the installed release. Results stay "
            "right, but the calls that need it use public functions or plain PyTorch, and are "
            "slower. A newer fused-activations may know this release.",
            stacklevel=2,
        )
