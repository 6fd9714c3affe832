"""`fuse` beside the layers of other Hub kernels, which `use_kernels=True` puts in a model."""

from types import MethodType

import kernels
import pytest
import torch
from torch import nn

from kinds import with_lora
from models import assert_ran_and_same, build, results, transformers
from support import DEVICE, compiled, fa, one_warning, randn
from twins import MLP, assert_alike, twins

CALLS = []


class Repository:
    """That of a layer which counts its calls, and computes what the module's class does."""

    def __init__(self):
        class HubLayer(nn.Module):
            can_torch_compile = True

            def forward(self, input):
                CALLS.append(type(self))
                return type(self).forward(self, input)

        self.layer = HubLayer

    def load(self):
        return self.layer


def hub_kernels(*names):
    mapping = {name: {DEVICE: Repository()} for name in names or ("SiLU", "GeLU", "NewGELU")}
    CALLS.clear()
    return kernels.use_kernel_mapping(mapping, inherit_mapping=False)


def kernelize(model, *names):
    with hub_kernels(*names):
        return kernels.kernelize(model, mode=kernels.Mode.TRAINING, device=DEVICE)


@pytest.mark.parametrize("fuses_first", [False, True])
@pytest.mark.parametrize("kind", ["llama", "llama with LoRA", "gpt2", "bert", "mixtral"])
def test_in_either_order_the_same_modules_are_fused(kind, fuses_first):
    def built():
        return with_lora(build("llama")) if "LoRA" in kind else build(kind)

    model, expected = built(), results(built())
    for apply in (fa.fuse, kernelize) if fuses_first else (kernelize, fa.fuse):
        apply(model)
    assert_ran_and_same(model, expected)
    twin = built()
    fa.fuse(twin), results(twin)
    assert fa.explain(model) == fa.explain(twin) and not CALLS
    fa.unfuse(model)
    results(model)
    assert CALLS


def test_use_kernels_through_a_change_of_mode(tmp_path, monkeypatch):
    """transformers kernelizes again on each change. Its own mapping would need the real Hub."""
    hub = transformers.integrations.hub_kernels
    monkeypatch.setattr(hub, "register_kernel_mapping_transformers", lambda: None)
    (plain := build("llama")).save_pretrained(tmp_path)
    with hub_kernels():
        model = type(plain).from_pretrained(tmp_path, use_kernels=True, device_map=DEVICE)
        results(model)
        assert CALLS
        CALLS.clear()
        assert str(fa.fuse(model)).startswith("2 fused, 0 skipped")
        for training in True, False, True:
            assert_ran_and_same(model.train(training), results(plain.train(training)))
    assert not CALLS


def test_under_the_compiler():
    mlp, x = build("llama").model.layers[0].mlp, randn(3, 16)
    expected = mlp(x)
    fa.fuse(kernelize(mlp))
    torch.testing.assert_close(compiled(mlp, backend="aot_eager")(x), expected)
    assert not CALLS


def test_any_other_patch_of_such_a_layer_is_respected():
    fused, plain = twins(kernelize(MLP(transformers.activations.SiLUActivation())))
    for mlp in fused, plain:
        mlp.act_fn.forward = MethodType(lambda self, x: x.sin(), mlp.act_fn)
    with one_warning("its forward has been replaced"):
        assert_alike(fused, plain)


@pytest.mark.parametrize("fuses_first", [False, True])
def test_a_module_that_has_a_kernel_of_its_own_keeps_it(fuses_first):
    mlp = MLP()
    mlp.__class__ = type("Hooked", (MLP,), {"kernel_layer_name": "SwiGLUMLP"})
    model = nn.Sequential(mlp, transformers.activations.SiLUActivation())
    if fuses_first:
        fa.fuse(model)
    kernelize(model, "SwiGLUMLP", "SiLU")
    report = fa.explain(model) if fuses_first else fa.fuse(model)
    reason = "it runs the kernel that `kernelize` has given it"
    assert report.skipped["0"] == report.skipped["1"] == reason
    model(randn(2, 4, dtype=torch.float64))
    assert len(CALLS) == 2


def test_experts_in_a_block_with_a_kernel_of_its_own_are_not_listed_as_fused():
    block = build("mixtral").model.layers[0].mlp
    block.__class__ = type("Hooked", (type(block),), {"kernel_layer_name": "MegaBlocksMoeMLP"})
    report = fa.fuse(kernelize(block, "MegaBlocksMoeMLP"))
    assert not report.fused and "the block around it runs the kernel" in report.skipped["experts"]
