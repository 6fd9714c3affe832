"""`kernel_mapping`, which offers our layers to the `kernels` package."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn

from . import layers

_DEVICE_TYPES = ("cpu", "cuda", "mps", "neuron", "npu", "rocm", "tpu", "xpu")


@dataclass(frozen=True)
class LoadedLayer:
    """A `kernels` repository for a layer of this very build, which needs no Hub and no path."""

    layer: type[nn.Module]
    layer_name: str

    def load(self) -> type[nn.Module]:
        return self.layer

    def __str__(self) -> str:
        return f"fused-activations (layer `{self.layer_name}`)"

    def __deepcopy__(self, memo: object) -> LoadedLayer:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None: kernelize leaves this on a module, which must open without this build."""
        return type(None), ()


def kernel_mapping() -> dict[str, dict[str, LoadedLayer]]:
    """A mapping for `kernels.use_kernel_mapping`: each of `layers` by its name, on every device.

    It takes no arguments, and needs the `kernels` package. Each layer's docstring says what that
    layer saves for backward.

    Example:
        >>> from kernels import Mode, kernelize, use_kernel_mapping
        >>> with use_kernel_mapping(fa.kernel_mapping()):
        ...     model = kernelize(nn.Linear(4, 4), mode=Mode.TRAINING)
    """
    try:
        import kernels
    except ImportError as error:
        raise ImportError(
            "kernel_mapping needs the kernels package: pip install kernels"
        ) from error
    devices = [device for device in _DEVICE_TYPES if _is_known(kernels, device)]
    return {
        name: dict.fromkeys(devices, LoadedLayer(getattr(layers, name), name))
        for name in layers.__all__
    }


def _is_known(kernels: ModuleType, device: str) -> bool:
    """Older releases know fewer device types, and refuse a mapping that names any other."""
    try:
        kernels.kernelize(nn.Module(), mode=kernels.Mode.INFERENCE, device=device)
    except ValueError:
        return False
    return True
