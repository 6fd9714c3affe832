"""Talks to the `kernels` package."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn

from .. import layers

_DEVICE_TYPES = ("cpu", "cuda", "mps", "neuron", "npu", "rocm", "tpu", "xpu")


@dataclass(frozen=True)
class LoadedLayer:
    """A `kernels` repository for a layer of this very build, so it needs no Hub and no path."""

    layer: type[nn.Module]
    layer_name: str

    def load(self) -> type[nn.Module]:
        return self.layer

    def __str__(self) -> str:
        return f"fused-activations (layer `{self.layer_name}`)"

    def __deepcopy__(self, memo: object) -> LoadedLayer:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """kernelize leaves it on the module, whose pickle must open without this build."""
        return type(None), ()


def _kernels(caller: str) -> ModuleType:
    try:
        import kernels
    except ImportError as error:
        raise ImportError(f"{caller} needs the kernels package: pip install kernels") from error
    return kernels


def kernel_mapping() -> dict[str, dict[str, LoadedLayer]]:
    """For `kernels.use_kernel_mapping`: each of `layers` under its own name, on every device."""
    kernels = _kernels("kernel_mapping")
    devices = [device for device in _DEVICE_TYPES if _is_known(kernels, device)]
    return {
        name: dict.fromkeys(devices, LoadedLayer(getattr(layers, name), name))
        for name in layers.__all__
    }


def _is_known(kernels: ModuleType, device: str) -> bool:
    """Older releases know fewer device types, and refuse a mapping that names another."""
    try:
        kernels.kernelize(nn.Module(), mode=kernels.Mode.INFERENCE, device=device)
    except ValueError:
        return False
    return True


def _any_forward(self: nn.Module, *args: object, **kwargs: object) -> None:
    """The signature that kernelize compares with the layer's."""


def kernelized_forward(layer: type[nn.Module]) -> Any:
    """The function that `kernelize` gives a module for this layer, or None if it gives none.

    It runs on a stand-in. On the model it would need a hook in each class, which other models
    share, and it would reset every kernel that our mapping lacks.
    """
    kernels = _kernels("fuse")
    name = layer.__name__
    stand_in = type(name, (nn.Module,), {"kernel_layer_name": name, "forward": _any_forward})()
    with kernels.use_kernel_mapping(
        {name: {"cpu": LoadedLayer(layer, name)}}, inherit_mapping=False
    ):
        kernels.kernelize(stand_in, mode=kernels.Mode.TRAINING, device="cpu")
    return layer.forward if stand_in.forward.__func__ is layer.forward else None
