"""The plugin through which Axolotl's YAML file calls `fuse`. Backward saves what `keep` says."""

import importlib
import logging
import os
from typing import Any, Literal, Optional

from torch import nn

from .._fusing.fuse import fuse

__all__ = ["FusedActivationsPlugin"]

# A Hub kernel's import statements may name only torch and the standard library.
_BasePlugin: Any = importlib.import_module("axolotl.integrations.base").BasePlugin
_LOG = logging.getLogger("axolotl.integrations.fused_activations")  # Axolotl prints only its own.

# These take over the MLPs and the attention's LoRA layers. Unless set, Axolotl turns them on.
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel")


class _Settings:
    """Axolotl makes this a base of its pydantic model of the YAML file."""

    fused_activations_keep: Optional[Literal["projections", "fp8", "input"]] = None
    fused_activations_exclude: Optional[list[str]] = None


class FusedActivationsPlugin(_BasePlugin):
    """Turns Axolotl's own LoRA kernels off, fuses each model that it loads, and logs the report.

    The settings `fused_activations_keep` and `fused_activations_exclude` go to `fuse`.
    """

    _logged = ""

    def get_input_args(self) -> str:
        return f"{__name__}.{_Settings.__name__}"

    def register(self, cfg: dict[str, Any]) -> None:
        """Axolotl calls this before it fills in its defaults."""
        if asked_for := [name for name in _LORA_KERNELS if cfg.get(name)]:
            _LOG.warning(
                "fused-activations turns off %s, since its own kernels do that work. "
                "To keep Axolotl's, remove the plugin.",
                ", ".join(asked_for),
            )
        for name in _LORA_KERNELS:
            cfg[name] = False

    def post_model_load(self, cfg: dict[str, Any], model: nn.Module) -> None:
        keep, exclude = cfg.get("fused_activations_keep"), cfg.get("fused_activations_exclude")
        report = str(fuse(model, keep=keep, exclude=exclude or ()))
        if report != self._logged and os.environ.get("RANK", "0") == "0":
            _LOG.info("fused-activations: %s", report)
        self._logged = report

    def post_trainer_create(self, cfg: dict[str, Any], trainer: Any) -> None:
        """For DPO and its relatives, it is the trainer that adds the adapters."""
        self.post_model_load(cfg, trainer.model)
