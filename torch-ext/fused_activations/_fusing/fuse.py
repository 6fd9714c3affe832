"""`fuse`, `unfuse` and `explain`."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from .._core import checks
from .._core.ownership import is_ours
from .._host import modules
from .._mlp.settings import Keep, read_keep
from . import reasons
from .attachment import attach, attachment_of
from .bind.lora_runner import LoraRunner
from .bind.program import Program
from .bind.recognition import FusingOptions, Outcome, Refusal, examine, recognise
from .bind.runner import OBSERVED, Runner
from .layers import RUNNER, adopted_forward
from .peers import experts, experts_lora, lora
from .peers.parallel import forward_holders
from .report import Report
from .trace import methods
from .trace.outlining import outline

_NOT_APPLIED = "it could be fused, but `fuse` has not been applied to it"
_GLOBAL_HOOK = "a global module hook is set"
_PARENT_KERNELIZED = "the block around it runs the kernel that `kernelize` has given it"


def fuse(
    model: nn.Module,
    *,
    cache_quantized_input: bool = False,
    keep: str | None = None,
    exclude: Iterable[str] = (),
) -> Report:
    """Fuse a model's MLPs, experts, LoRA layers and activations in place, and report on them.

    A module is fused only where its code is known to compute one of our functions. For backward, a
    fused MLP then saves its input and its projections, but not the activation or the product. That
    includes peft's LoRA on an MLP or on experts, whether it is added before or after this call.
    Any other LoRA layer that the model has now, such as attention's, becomes one operation.
    Nothing is fused if DISABLE_KERNEL_MAPPING=1 is set, which is the `kernels` package's switch.

    Args:
        model: Any module. Its state_dict and its classes do not change.
        cache_quantized_input: True means keep="fp8".
        keep: What the MLPs save, as for `gated_mlp`. The default is "projections", except that a
            GPU then trains small batches of an MLP without a gate by torch's steps. The report says
            where "input" is not possible, because a projection has to be called as a module.
        exclude: fnmatch patterns of module paths to leave alone, with all that is under them.
            A pattern that matches no module gives a warning.

    Example:
        >>> fa.fuse(nn.Sequential(nn.SiLU(), nn.Linear(4, 4), nn.GELU()), exclude=["0"]).fused
        ['2']
    """
    _check_model(model)
    kept = _what_to_keep(cache_quantized_input, keep)
    is_keep_given = keep is not None or kept is Keep.FP8
    excluded = _excluded_modules(model, exclude)
    if not modules.CAN_INSPECT:
        return explain(model)
    if os.environ.get("DISABLE_KERNEL_MAPPING", "0") not in ("", "0"):
        return _survey(model, "fusing is switched off by DISABLE_KERNEL_MAPPING", excluded)
    warned: set[str] = set()
    fused: list[tuple[Runner, nn.Module, Any]] = []
    absorbed: set[int] = set()  # Fused modules do not call these children.
    for module in model.modules():
        method = methods.method_to_fuse(module)
        if id(module) in excluded or id(module) in absorbed or _is_our_own(module, method):
            continue
        if lora.adapts_a_linear_layer(module):
            if not _obstacle_to_lora(module):
                attach(module, method, LoraRunner(FusingOptions()))
            continue
        if experts_lora.is_wrapper(module):
            experts_lora.fuse_wrapper(module)
            continue
        names = tuple(n for n, c in module.named_children() if excluded and _holds_any(c, excluded))
        function = _function_to_fuse(module, method)
        outlined = function is not _class_method(module, method)
        runner = Runner(FusingOptions(kept, names, outlined, is_keep_given), warned)
        outcome = runner.outcome(module, function)
        if isinstance(outcome, Program) and not _replacement(module, method):
            fused.append((runner, module, function))
            if methods.is_experts(module):
                whole = experts.ExpertsRunner(experts.verdict(module, outcome))
                attach(module, method, runner, whole)
            else:
                attach(module, method, runner)
                absorbed |= _skipped_children(module, outcome)
    for module in model.modules():
        experts_lora.watch_for_wrappers(module)
    for runner, module, function in fused:  # Only now do their children have their last forwards.
        runner.remember(recognise(module, function, runner.options))
    return _survey(model, _NOT_APPLIED, excluded)


def unfuse(model: nn.Module) -> None:
    """Undo `fuse`, and nothing else. The modules then save for backward what they did before.

    Args:
        model: A model that has been fused, or any part of one.

    Example:
        >>> model = nn.Sequential(nn.SiLU())
        >>> report = fa.fuse(model)
        >>> fa.unfuse(model)
        >>> fa.explain(model).fused
        []
    """
    _check_model(model)
    for module in model.modules():
        if attachment := attachment_of(module):
            attachment.detach()


def explain(model: nn.Module) -> Report:
    """Report on a model as it is now, without changing it.

    `fused` lists only the modules where our code can run, and `details` says what each one saves
    for backward. Once a module has run, that describes the route which its last call took, even if
    it was the original forward. A module that has stopped is under `skipped`, with the reason.

    Args:
        model: Any module, fused or not.

    Example:
        >>> model = nn.Sequential(nn.SiLU())
        >>> report = fa.fuse(model)
        >>> fa.explain(model).details
        {'0': 'silu; keeps its input'}
    """
    _check_model(model)
    if not modules.CAN_INSPECT:
        return Report(skipped={"": "this torch does not show us whether a module has hooks"})
    return _survey(model, _NOT_APPLIED, set())


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def _what_to_keep(cache_quantized_input: bool, keep: str | None) -> Keep:
    saves_fp8 = checks.flag("cache_quantized_input", cache_quantized_input)
    if keep is None:
        return Keep.FP8 if saves_fp8 else Keep.PROJECTIONS
    if saves_fp8 and read_keep(keep) is not Keep.FP8:
        raise ValueError(f'cache_quantized_input=True means keep="fp8", but keep is {keep!r}')
    return read_keep(keep)


def _holds_any(module: nn.Module, ids: set[int]) -> bool:
    return any(id(inner) in ids for inner in module.modules())


def _excluded_modules(model: nn.Module, exclude: Iterable[str]) -> set[int]:
    """Their ids. A module that has several paths is excluded if any of them is."""
    several = isinstance(exclude, Iterable) and not isinstance(exclude, str)
    patterns: list[Any] = list(exclude) if several else [exclude]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"exclude must hold fnmatch patterns of module paths, got {exclude!r}")
    named, excluded = dict(model.named_modules(remove_duplicate=False)), set()
    for pattern in patterns:
        paths = [path for path in named if fnmatchcase(path, pattern)]
        excluded |= {id(inner) for path in paths for inner in named[path].modules()}
        if not paths:
            warnings.warn(
                f"fused-activations finds no module that matches {pattern!r} in `exclude`. "
                f"The nearest path is {_nearest_path(pattern, [*named])!r}.",
                stacklevel=3,
            )
    return excluded


def _nearest_path(pattern: str, paths: list[str]) -> str:
    """A wrapper such as peft's puts a prefix before every path, which is the usual surprise."""
    prefixed = [path for path in paths if fnmatchcase(path, f"*.{pattern}")]
    return (prefixed or get_close_matches(pattern, paths, n=1, cutoff=0))[0]


def _survey(model: nn.Module, why_not_fused: str, excluded: set[int]) -> Report:
    report = Report()
    absorbed: set[int] = set()
    awaited: list[nn.Module] = []
    for path, module in model.named_modules():
        method = methods.method_to_fuse(module)
        for name, experts_module in _bypassed_experts(module):
            report.skipped[f"{path}.{name}".lstrip(".")] = _PARENT_KERNELIZED
            absorbed |= {id(inner) for inner in experts_module.modules()}
        if id(module) in absorbed or _is_our_own(module, method):
            continue
        if (wrappers := experts_lora.awaited_wrappers(module)) is not None:
            awaited += wrappers
            continue
        why_inactive = why_not_fused
        if excluded and _holds_any(module, excluded):
            why_inactive = f"{'it' if id(module) in excluded else 'a part of it'} is excluded"
        if lora.adapts_a_linear_layer(module):
            _survey_lora(report, path, module, why_inactive)
            continue
        if experts_lora.is_wrapper(module):
            _survey_wrapper(report, path, module, why_inactive, module in awaited)
            continue
        (outcome, is_active), is_experts = _examine(module, method), methods.is_experts(module)
        gate_only = _why_only_the_gate(module, outcome) if is_experts else ""
        if isinstance(outcome, Program) and (not gate_only or methods.calls_its_gate(module)):
            if is_experts or is_active or id(module) not in excluded:
                running = {id(m) for m in module.modules() if attachment_of(m) and not is_active}
                absorbed |= _skipped_children(module, outcome) - running
            if is_active:
                absorbed |= _ids_at(module, outcome.taken)
                report.fused.append(path)
                report.details[path] = _details(module, method, outcome, gate_only)
            else:
                report.skipped[path] = why_inactive
        elif isinstance(outcome, Program):
            ending = ", and does not call the gate that we fuse" if method == methods.GATE else ""
            report.skipped[path] = gate_only + ending
        elif is_active or is_experts or reasons.looks_fusable(path, module):
            function = _class_method(module, method)
            replaced = _replacement(module, method)
            report.skipped[path] = replaced or reasons.in_users_words(module, function, outcome)
    return report


def _bypassed_experts(block: nn.Module) -> list[tuple[str, nn.Module]]:
    """The Hub's kernels for a block of experts read their weights, and do not call them."""
    if not modules.is_kernelized(block):
        return []
    return [(name, child) for name, child in block.named_children() if methods.is_experts(child)]


def _obstacle_to_lora(layer: nn.Module) -> str:
    return _replacement(layer, "forward") or lora.why_it_is_called(layer, lora.Site.LAYER)


def _survey_lora(report: Report, path: str, layer: nn.Module, why_not_fused: str) -> None:
    attachment = attachment_of(layer)
    runner = attachment.runner if attachment and attachment.is_in_place() else None
    obstacle = _obstacle_to_lora(layer)
    if obstacle or not isinstance(runner, LoraRunner):
        report.skipped[path] = obstacle or why_not_fused
    elif any(modules.GLOBAL_HOOKS):
        report.skipped[path] = _GLOBAL_HOOK
    else:
        report.fused.append(path)
        report.details[path] = runner.layer_details(layer)


def _survey_wrapper(
    report: Report, path: str, wrapper: Any, why_not_fused: str, is_awaited: bool
) -> None:
    base, attachment = wrapper.get_base_layer(), attachment_of(wrapper)
    if any(modules.GLOBAL_HOOKS):
        obstacle = _GLOBAL_HOOK
    else:
        obstacle = _replacement(wrapper, "forward") or experts_lora.obstacle(wrapper)
    if not obstacle:
        outcome, is_active = _examine(base, methods.method_to_fuse(base))
        if _why_only_the_gate(base, outcome):
            obstacle = "its experts cannot be fused whole"
        elif not (is_active and (is_awaited or attachment and attachment.is_in_place())):
            obstacle = why_not_fused
    if obstacle:
        report.skipped[path] = obstacle
    else:
        report.fused.append(path)
        report.details[path] = experts_lora.details(wrapper)


def _why_only_the_gate(module: nn.Module, gate: Outcome) -> str:
    """Why the forward of experts cannot be fused as a whole, or "" if it can."""
    if not isinstance(gate, Program):
        return gate.reason
    attachment = attachment_of(module)
    is_free = attachment.is_called("forward") if attachment else not _replacement(module, "forward")
    if not is_free:
        return "its forward has been replaced"
    verdict = experts.verdict(module, gate)
    return verdict.obstacle(module) if verdict else "its gate does more than activate"


def _details(module: nn.Module, method: str, program: Program, gate_only: str) -> str:
    attachment = attachment_of(module)
    runner = attachment.runner if attachment else vars(module).get(RUNNER)
    details = runner.details(module, program) if runner else program.details(module, None)
    whole = attachment and attachment.forward_runner
    if attachment and isinstance(whole, experts.ExpertsRunner) and not gate_only:
        if whole.ran_whole is False:
            return (
                "its last call ran the original forward, whose tensors did not suit our operation"
            )
        if details is not OBSERVED:
            return experts.details(module, program, attachment.runner.options.keep)
    return details + f" (only the gate is fused, because {gate_only})" * bool(gate_only)


def _examine(module: nn.Module, method: str) -> tuple[Outcome, bool]:
    """The outcome for the module as it is now, and whether `fuse` or a layer has been applied."""
    attachment, function = attachment_of(module), _class_method(module, method)
    own = None if _is_parallel(module, method) else modules.instance_method(module, method)
    if replaced := _replacement(module, method):
        return Refusal(replaced), attachment is not None
    if attachment and attachment.is_called():
        if attachment.runner.options.outlined and (parts := outline(function)):
            function = parts.piece
        outcome, is_active = attachment.runner.outcome(module, function), True
    elif own is None and attachment:
        return Refusal(f"its {method} has been reset since `fuse`, by kernelize perhaps"), True
    else:  # It is either untouched, or `kernelize` has given it one of our layers.
        function = (
            _function_to_fuse(module, method) if own is None else adopted_forward(module, own)
        )
        runner = own and vars(module).get(RUNNER) or Runner(FusingOptions())
        outcome, is_active = runner.outcome(module, function), own is not None
    if is_active and isinstance(outcome, Program) and any(modules.GLOBAL_HOOKS):
        return Refusal(_GLOBAL_HOOK), True
    return outcome, is_active


def _class_method(module: nn.Module, method: str) -> Any:
    """For experts without a gate's method, this is the function that stands for one."""
    if method == "forward" and methods.is_experts(module):
        return methods.activation_of(module)
    return inspect.getattr_static(type(module), method)


def _function_to_fuse(module: nn.Module, method: str) -> Any:
    """The method, or a piece of it if only that can be fused."""
    function = _class_method(module, method)
    has_layers = sum(isinstance(child, nn.Linear) for child in module.children()) >= 2
    if method == "forward" and has_layers and (parts := outline(function)):
        for candidate in function, parts.piece:
            if isinstance(examine(module, candidate, FusingOptions()), Program):
                return candidate
    return function


def _is_our_own(module: nn.Module, method: str) -> bool:
    return is_ours(inspect.getattr_static(type(module), method))


def _is_parallel(module: nn.Module, method: str) -> bool:
    """Whether transformers has wrapped these experts' forward in a way that we can get inside."""
    return method == "forward" and methods.is_experts(module) and bool(forward_holders(module))


def _replacement(module: nn.Module, method: str) -> str | None:
    """Why this instance's own version of the method is one that we must leave in place."""
    own = modules.instance_method(module, method)
    if own is None or is_ours(own) or _is_parallel(module, method):
        return None
    if reasons.is_ligers(own):
        return reasons.LIGER
    if method == "forward" and modules.is_kernelized(module):
        return "it runs the kernel that `kernelize` has given it"
    return f"its {method} has been replaced, by another kernel perhaps"


def _ids_at(module: nn.Module, paths: frozenset[str]) -> set[int]:
    named = module.named_modules(remove_duplicate=False)
    return {id(inner) for path, inner in named if path in paths}


def _skipped_children(module: nn.Module, program: Program) -> set[int]:
    """The ids of the modules whose work the program does itself, and of unused simple children."""
    traced, method = _ids_at(module, program.traced), methods.method_to_fuse(module)
    is_piece = _function_to_fuse(module, method) is not _class_method(module, method)
    if is_piece or method == methods.FEED_FORWARD:
        return traced  # The rest of the forward may use the others.
    unused = [child for name, child in module.named_children() if name not in program.called]
    return traced | {id(child) for child in unused if not modules.has_contents(child)}
