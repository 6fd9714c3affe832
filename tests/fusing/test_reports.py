"""`explain`, `unfuse`, `exclude`, the report's words, and the warning when a module stops."""

import copy
import re
import sys
from types import MethodType

import kernels
import pytest
import torch
from torch import nn

from kinds import experts_of, with_lora
from models import build, transformers
from support import DEVICE, fa, one_warning, randn
from twins import MLP, assert_alike, example, twins, wide_tensors

JOINED = "gated silu with all the projections; keeps gate and up"


def two_mlps():
    return nn.Sequential(MLP(), MLP(), nn.GELU())


def test_explain_changes_nothing_and_agrees_with_fuse():
    model = two_mlps()
    states = [dict(vars(module)) for module in model.modules()]
    before = fa.explain(model)
    assert before.fused == [] and list(before.skipped) == ["0", "1", "2"]
    assert "`fuse` has not been applied" in before.skipped["0"]
    assert states == [vars(module) for module in model.modules()]
    report = fa.fuse(model)
    assert report == fa.explain(model)
    assert report.details == {"0": JOINED, "1": JOINED, "2": "gelu; keeps its input"}


def another_kernel(mlp):
    mlp.act_fn.forward = MethodType(lambda self, x: x * x.sigmoid(), mlp.act_fn)


STOPPERS = {
    "act_fn is SiLU, and it has hooks": lambda m: m.act_fn.register_forward_hook(lambda *_: None),
    "act_fn is SiLU, and its forward has been replaced": another_kernel,
    "act_fn is Mish, and its forward calls mish": lambda m: setattr(m, "act_fn", nn.Mish()),
}


@pytest.mark.parametrize("reason", STOPPERS)
def test_a_module_that_stops_warns_once_and_explain_says_why(reason):
    model, plain = twins(two_mlps())
    for mlp in (*model[:2], *plain[:2]):
        STOPPERS[reason](mlp)
    report = fa.explain(model)
    assert report.fused == ["2"] and report.skipped["0"].startswith(reason)
    with one_warning(f"stopped fusing a MLP.*{reason}"):
        assert_alike(model, plain)
    for mlp in model[:2]:
        mlp.act_fn = nn.SiLU()
    assert fa.explain(model).fused == ["0", "1", "2"] and wide_tensors(model[0]) == 2


def test_the_details_follow_what_is_kept():
    mlp = MLP()
    assert fa.fuse(mlp, cache_quantized_input=True).details[""] == f"{JOINED} in FP8"
    fa.fuse(mlp)
    with mlp.down_proj.register_forward_hook(lambda *_: None):
        assert "may keep their product" in fa.explain(mlp).details[""] and wide_tensors(mlp) == 3
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert fa.explain(mlp).skipped[""] == "a global module hook is set"
        assert wide_tensors(mlp) == 4
    assert fa.explain(mlp).details[""] == JOINED and wide_tensors(mlp) == 2


class Watching(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@pytest.mark.filterwarnings("ignore:Complex modules")
def test_the_details_describe_the_last_call():
    mlp, x = twins(MLP(nn.Tanh()))[0], example()

    def details_after(x):
        mlp(x)
        return fa.explain(mlp).details[""]

    whole = details_after(x)
    with Watching():
        assert "original forward, for a mode" in details_after(x)
    assert "original forward, for a mode" in fa.explain(mlp).details[""]
    assert details_after(x) == whole == JOINED.replace("silu", "tanh")
    mlp.down_proj.bias = nn.Parameter(example(1))  # Only torch broadcasts a bias.
    assert details_after(x).startswith("gated tanh; keeps gate and up, and the next layer may")
    mlp.to(torch.complex128)
    assert "ran the original forward" in details_after(x.to(torch.complex128))
    assert fa.explain(copy.deepcopy(mlp)).details[""] == whole  # The copy has not run.


def test_the_details_say_that_dropout_on_a_strided_input_has_the_layers_called():
    mlp = twins(with_lora(MLP(), lora_dropout=0.1))[0]
    mlp(example(4, 5).T)
    assert "did not suit the whole operation" in fa.explain(mlp).details[""]
    mlp(example())
    assert "all the projections and their LoRA" in fa.explain(mlp).details[""]


def test_the_details_of_experts_describe_the_last_call():
    experts = twins(experts_of().requires_grad_(False))[0]
    inputs = randn(6, 16), randn(6, 3).topk(2).indices, randn(6, 2).requires_grad_()
    experts(*inputs)  # With only the routing weights trained, their own code saves less.
    assert "ran the original forward" in fa.explain(experts).details[""]
    experts(inputs[0].requires_grad_(), *inputs[1:])
    assert "all the experts' projections" in fa.explain(experts).details[""]


@pytest.mark.parametrize("patched", ["by Liger", "instance", "class"])
def test_experts_that_another_kernel_has_taken_over_are_not_listed_as_fused(patched, monkeypatch):
    model = build("mixtral", num_hidden_layers=1, experts_implementation="grouped_mm")
    (path,) = fa.fuse(model).fused
    experts = model.get_submodule(path)
    if patched == "by Liger":
        liger = pytest.importorskip("liger_kernel.transformers.monkey_patch")
        liger._patch_swiglu_module(
            experts, sys.modules["liger_kernel.transformers.swiglu"].LigerExperts
        )
    else:
        forward = lambda *inputs: inputs[-3]  # noqa: E731
        monkeypatch.setattr(experts if patched == "instance" else type(experts), "forward", forward)
    report = fa.explain(model)
    assert (
        path not in report.fused and "does not call the gate that we fuse" in report.skipped[path]
    )


def test_kernelize_after_fuse_may_reset_a_module():
    model = nn.Sequential(transformers.activations.NewGELUActivation())
    paths = fa.fuse(model).fused
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device=DEVICE)
    report = fa.explain(model)
    assert report.fused == [] and all("kernelize" in report.skipped[path] for path in paths)
    assert fa.fuse(model).fused == paths


def test_unfuse_undoes_fuse_and_nothing_else():
    model = two_mlps()
    model[0].__class__ = type("Hooked", (MLP,), {"kernel_layer_name": "GatedMLP"})
    with kernels.use_kernel_mapping(fa.kernel_mapping(), inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device=DEVICE)
    states = [dict(vars(module)) for module in model.modules()]
    fa.fuse(model)
    fa.fuse(model, cache_quantized_input=True)
    assert fa.unfuse(model) is None
    assert states == [vars(module) for module in model.modules()]
    assert fa.explain(model).fused == ["0"]
    assert [wide_tensors(mlp) for mlp in model[:2]] == [2, 4]


def test_unfuse_leaves_a_wrapper_that_came_later():
    mlp = MLP()
    fa.fuse(mlp)
    inner = mlp.forward
    mlp.forward = wrapper = lambda x: -inner(x)
    fa.unfuse(mlp)
    x = example()
    assert mlp.forward is wrapper and wide_tensors(mlp) == 4
    torch.testing.assert_close(mlp(x), -MLP.forward(mlp, x))


def test_exclude():
    for exclude, expected in (["1"], ["0", "2"]), ("[02]", ["1"]), (["*"], []):
        model = two_mlps()
        report = fa.fuse(model, exclude=exclude)
        assert report.fused == expected == fa.explain(model).fused
        assert all(report.skipped[path] == "it is excluded" for path in set("012") - set(expected))
    model = two_mlps()
    assert fa.fuse(model, exclude=["0.down_proj", "1.act_fn"]).fused == ["0", "2"]
    assert [wide_tensors(mlp) for mlp in model[:2]] == [3, 4]
    with pytest.raises(TypeError, match="exclude must hold fnmatch patterns.*got"):
        fa.fuse(model, exclude=[model[0]])
    for function in fa.explain, fa.unfuse:
        with pytest.raises(TypeError, match="model must be an nn.Module, got dict"):
            function({})


@pytest.mark.parametrize(
    "pattern, nearest",
    [
        ("model.layers.1.mlp", "base_model.model.model.layers.1.mlp"),
        ("model.layers.*.mlp", "base_model.model.model.layers.0.mlp"),
        ("base_model.model.model.layer.1.mlp", "base_model.model.model.layers.1.mlp"),
    ],
)
def test_a_pattern_that_matches_nothing_warns_with_the_nearest_path(pattern, nearest):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["up_proj"]))
    with one_warning(f"{re.escape(repr(pattern))} in `exclude`.*{nearest!r}"):
        assert len(fa.fuse(model, exclude=["*.lm_head", pattern]).fused) == 2


def test_the_cache_is_not_claimed_where_it_has_no_effect():
    details = fa.fuse(build("bert"), cache_quantized_input=True).details
    assert details["bert.encoder.layer.0"].endswith("keeps its projection in FP8")
    assert "FP8" not in details["cls.predictions.transform"]


def test_a_report_has_no_noise_and_says_why_it_is_empty():
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated as Norm

    report = fa.fuse(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), Norm(4)))
    assert report == fa.Report()
    assert "no module here is an activation or a gated MLP" in str(report)


@pytest.mark.parametrize("patched", ["class", "instance"])
def test_a_liger_mlp_is_named(patched):
    liger = pytest.importorskip("liger_kernel.transformers.swiglu").LigerSwiGLUMLP
    mlp = build("llama").model.layers[0].mlp
    if patched == "class":
        mlp = liger(mlp.config)
    else:
        mlp.forward = MethodType(liger.forward, mlp)
    reason = fa.fuse(mlp).skipped[""]
    assert "Liger" in reason and "swiglu=False" in reason
