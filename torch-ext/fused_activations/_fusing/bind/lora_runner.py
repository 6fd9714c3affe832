"""Runs one of peft's LoRA layers as one operation, in place of its forward."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from ..._core.tensors import as_dtype
from ..._host.checkpointing import repeatable, saved_tensor_hooks
from ..._host.modules import GLOBAL_HOOKS
from ..._host.torch_state import may_be_watched
from ..._runtime.binding import Binder
from ..peers import lora
from ..peers.lora import Site
from .adapters import Reader
from .placement import BITSANDBYTES_RAN
from .recognition import FusingOptions
from .routes import UNFUSED, Reach, of_one_layer
from .runner import OBSERVED, Runner, is_unobserved


class LoraRunner(Runner):
    """It needs no trace: a trial vouches for the layer's class, and `Reader` checks its state."""

    def __init__(self, options: FusingOptions, warned: set[str] | None = None) -> None:
        super().__init__(options, warned)
        self._reader, self._binder = Reader(Site.LAYER), Binder(of_one_layer)

    def call(self, module: Any, function: Any, x: Tensor, runs: bool = True) -> Any:
        watched = may_be_watched()
        if watched and is_dynamo_compiling():  # The compiler fuses the casts and the sum itself.
            return function(module, x)
        is_observed = (watched or has_torch_function((x,))) and not is_unobserved(x)
        self._last = OBSERVED if is_observed else None
        is_served = not (is_observed or self.stopped or any(GLOBAL_HOOKS))
        layers, tensors = self._reader.read(x if is_served else None, module)
        tensors = (x, *tensors)
        route = self._binder.route(layers, tensors, 1) if layers else UNFUSED
        # The route also depends on the input's layout, which offloading may not restore.
        if saved_tensor_hooks() and repeatable(self, route is UNFUSED):
            route = UNFUSED
        self.route = route
        if route.reach is Reach.INPUT:
            return route.run(tensors)[0]
        if route.reach is Reach.NOTHING:
            return function(module, x)
        result = module.base_layer(x)
        return as_dtype(result + route.run(tensors)[0], result.dtype)

    def layer_details(self, module: nn.Module) -> str:
        """What the last call ran, or before any, what one on many tokens would run."""
        why = lora.why_its_base_is_called(module)
        reach = self.route.reach if self.route else Reach.ALL_LORA if why else Reach.INPUT
        if self._last is OBSERVED:
            return OBSERVED
        if reach is Reach.NOTHING:
            return "its last call ran the original forward, which its adapters or its input needed"
        if reach is Reach.INPUT:
            return f"the {'4-bit ' * lora.is_quantized(module)}layer and its LoRA; keeps its input"
        why = why or BITSANDBYTES_RAN
        return f"its LoRA, beside a call of the base layer; keeps its input ({why})"
