"""`fuse` on transformers' models."""

import copy
import pickle
import weakref
from functools import partial
from types import MethodType

import kernels
import pytest
import torch
from torch import nn

from models import (
    CONFIGS,
    assert_ran_and_same,
    assert_same,
    build,
    our_calls,
    results,
    transformers,
    wide_tensors_kept,
)
from reference import relative_error
from support import (
    DEVICE,
    ON_GPU,
    TensorsMade,
    allocations,
    assert_identical,
    exhaustive,
    fa,
    on_both_backends,
    randn,
    real_checkpoint,
    stops_fusing,
    triton_only,
)

LLAMA = ["model.layers.0.mlp", "model.layers.1.mlp"]
# What the first fused path ends in, and what then runs.
EXPECTED = {
    "gemma": ("mlp", "gelu_tanh", None),
    "gemma2": ("mlp", "gelu_tanh", None),
    "phi3": ("mlp", "silu", "gate_first"),
    "mixtral": ("experts", "silu", "gate_first"),
    "gpt-oss": ("experts", "quick_gelu", "interleaved"),
    "gpt2": ("mlp", "gelu_tanh", None),
    "nemotron-h": ("experts", "squared_relu", None),
    "bert": ("layer.0", "gelu", None),
    "t5": ("act", "relu", None),
    "t5-gated": ("DenseReluDense", "gelu_tanh", None),
}


ONE_ACTIVATION = [kind for kind in CONFIGS if kind != "llama4"]
ON_TRITON = ("llama", "gemma", "phi3", "mixtral", "gpt2")  # Split, packed, experts and no gate.


@pytest.mark.parametrize("training", [True, exhaustive(False)], ids=["train", "eval"])
@on_both_backends("kind", ONE_ACTIVATION, ON_TRITON)
def test_our_code_runs_and_changes_neither_logits_nor_gradients(backend, kind, training):
    model = build(kind).train(training)
    expected, state = results(model), copy.deepcopy(model.state_dict())
    report = fa.fuse(model)
    ending, *spec = EXPECTED.get(kind, ("mlp", "silu", None))
    assert report.fused[0].endswith(f".{ending}")
    assert not report.skipped
    assert [[s.activation, s.layout] for s in assert_ran_and_same(model, expected)] == [spec]
    assert_identical(model.state_dict(), state)


def test_vit():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=2, image_size=8, patch_size=4)
    model, pixels = transformers.ViTModel(config).to(DEVICE).eval(), randn(2, 3, 8, 8)
    expected = model(pixels).pooler_output
    fa.fuse(model)
    with our_calls() as specs, torch.no_grad():
        torch.testing.assert_close(model(pixels).pooler_output, expected)
    assert [spec.activation for spec in specs] == ["gelu", "gelu", "tanh"]


@stops_fusing
@pytest.mark.parametrize("when", ["configured", "before", "after"])
@pytest.mark.parametrize(
    "name, ours", [("gelu", "gelu"), ("relu2", "squared_relu"), ("mish", None)]
)
def test_the_activation_that_the_module_really_has(name, ours, when):
    expected = results(build("llama", hidden_act=name))
    model = build("llama", hidden_act=name if when == "configured" else "silu")
    if when == "after":
        fa.fuse(model)
        results(model)
    for layer in model.model.layers if when != "configured" else []:
        layer.mlp.act_fn = transformers.activations.ACT2FN[name]
    if when != "after":
        report = fa.fuse(model)
        assert report.fused == (LLAMA if ours else [])
        assert ours or "act_fn is MishActivation" in report.skipped[LLAMA[0]]
    specs = assert_ran_and_same(model, expected, 2 if ours else 0)
    assert [spec.activation for spec in specs] == ([ours] if ours else [])


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_an_mlp_keeps_two_wide_tensors_of_four_or_one_with_the_cache(backend, kind):
    model = build(kind, torch.bfloat16, intermediate_size=256)
    mlp = model.model.layers[0].mlp
    assert wide_tensors_kept(mlp) == 4
    for cache, expected in (False, 2), (True, 1), (False, 2):
        fa.fuse(model, cache_quantized_input=cache)
        assert wide_tensors_kept(mlp) == pytest.approx(expected, rel=0.01)


def test_without_gradients_gate_and_up_are_freed_before_the_down_projection():
    mlp, references, alive = build("llama").model.layers[0].mlp, [], []
    for projection in mlp.gate_proj, mlp.up_proj:
        projection.register_forward_hook(lambda *call: references.append(weakref.ref(call[-1])))
    mlp.down_proj.register_forward_pre_hook(lambda *_: alive.extend(r() for r in references))
    assert fa.fuse(mlp).fused
    with torch.no_grad():
        mlp(randn(2, 16))
    assert alive == [None, None]


@triton_only
def test_a_packed_projection_gets_one_gradient_tensor(backend):
    mlp = build("phi3").model.layers[0].mlp
    fa.fuse(mlp)
    out, grad = mlp(randn(4, 16)), randn(4, 16)
    with TensorsMade() as made:
        torch.autograd.grad(out, list(mlp.parameters()), grad)
    mm = torch.ops.aten.mm.default
    assert made.operations == [mm, *allocations(1), mm, mm]


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_fused_relu_keeps_no_more_than_torchs(backend, is_alone):
    model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 16)).to(DEVICE)
    assert fa.fuse(model[1] if is_alone else model).fused == [""]
    assert wide_tensors_kept(model, torch.float32) == 1
    x = randn(2, 16, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradgradcheck(model.double(), x, fast_mode=True)


@pytest.mark.parametrize("kind", ["llama", "phi3", "gpt-oss"])
def test_the_cache_leaves_the_logits_alone(kind):
    model = build(kind)
    expected = results(model)
    fa.fuse(model, cache_quantized_input=True)
    logits, *grads = results(model)
    assert_same([logits], expected[:1])
    actual, exact = (torch.cat([x.flatten() for x in xs]) for xs in (grads, expected[1:]))
    assert 1e-3 < relative_error(actual, exact) < (0.3 if kind == "gpt-oss" else 0.1)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_gradient_checkpointing(backend, kind, reentrant):
    model = build(kind)
    expected = results(model)
    fa.fuse(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_ran_and_same(model, expected, calls=4)


def test_autocast():
    model = build("llama")
    step = torch.autocast(DEVICE, torch.float16)(results)
    expected = step(model)
    fa.fuse(model)
    assert max(map(relative_error, step(model), expected)) < 0.02


def test_fusing_is_idempotent_and_touches_nothing_else():
    model, other = build("mixtral"), build("mixtral")
    expected = results(other)
    classes = {type(module): dict(vars(type(module))) for module in model.modules()}
    norm = model.model.norm
    norm.forward = theirs = MethodType(lambda self, x: type(self).forward(self, x), norm)
    assert fa.fuse(model) == fa.fuse(model)
    assert_ran_and_same(model, expected)
    assert norm.forward is theirs
    assert classes == {kind: dict(vars(kind)) for kind in classes}
    assert not assert_ran_and_same(other, expected, calls=0)


def test_another_kernel_on_the_activation_keeps_running():
    model, calls = build("llama"), []
    activation = model.model.layers[0].mlp.act_fn
    activation.forward = MethodType(lambda _, x: calls.append(x) or x * x.sigmoid(), activation)
    report = fa.fuse(model)
    assert report.fused == LLAMA[1:]
    assert "another kernel" in report.skipped[LLAMA[0]]
    results(model)
    assert len(calls) == 1


def test_our_own_layers_and_a_later_kernelize_are_no_obstacle():
    model = build("llama")
    expected = results(model)
    with kernels.use_kernel_mapping(fa.kernel_mapping(), inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING)
        assert fa.fuse(model).fused == LLAMA
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE)
    assert_ran_and_same(model, expected)
    assert model.model.layers[0].mlp(randn(2, 16)).grad_fn.name() == "FusedBackward"


@pytest.mark.parametrize("kind", ["llama", "gpt-oss", "gpt2"])
def test_copies_conversions_and_saving(kind, tmp_path):
    model = build(kind).eval()
    expected = results(model)
    path = fa.fuse(model).fused[0].partition(".mlp")[0] + ".mlp"
    clone = copy.deepcopy(model).double().float()
    model.save_pretrained(tmp_path)
    stored = pickle.dumps(model.get_submodule(path))  # kernels 0.16 cannot pickle a whole Llama.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()  # A copy that still used these would show it.
    assert_ran_and_same(clone, expected)
    assert_same(results(type(model).from_pretrained(tmp_path).to(DEVICE)), expected)
    assert fa.__name__.encode() not in stored
    clone.set_submodule(path, pickle.loads(stored))
    assert_same(results(clone), expected)


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.3)
    return peft.get_peft_model(model, config)


def with_down_changed(change, model):
    for layer in model.model.layers:
        layer.mlp.down_proj = change(layer.mlp.down_proj) or layer.mlp.down_proj
    return model


class Rounded(nn.Linear):
    """As a quantised layer is: a subclass whose weight means something else."""

    def forward(self, x):
        return nn.functional.linear(x, (8 * self.weight).round() / 8, self.bias)


def rounded(linear):
    linear.__class__ = Rounded


def hooked(linear):
    linear.register_forward_hook(lambda module, inputs, out: out + inputs[0].mean())


def backward_hooked(linear):
    linear.register_full_backward_hook(lambda module, grads, _: (2 * grads[0],))


def patched(linear):
    linear.forward = lambda x: -nn.Linear.forward(linear, x)


def offloaded(model):
    return pytest.importorskip("accelerate").cpu_offload(model.eval(), DEVICE)


WRAPPERS = {"lora": with_lora, "offloaded": offloaded} | {
    change.__name__: partial(with_down_changed, change)
    for change in (rounded, hooked, backward_hooked, patched, nn.utils.parametrizations.orthogonal)
}


@pytest.mark.parametrize("fuse_first", [False, True], ids=["then fused", "after fusing"])
@pytest.mark.parametrize("kind", ["llama", "phi3"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_projections_are_still_called(wrapper, kind, fuse_first):
    def wrap(model):
        torch.manual_seed(3)
        return WRAPPERS[wrapper](model)

    expected, model = results(wrap(build(kind, mlp_bias=True))), build(kind, mlp_bias=True)
    if fuse_first:
        fa.fuse(model)
        results(model)
    model = wrap(model)
    if not fuse_first:
        assert sum(path.endswith("mlp") for path in fa.fuse(model).fused) == 2
    assert_ran_and_same(model, expected)
    if wrapper == "offloaded":  # With gradients on, too.
        mlp = model.model.layers[0].mlp
        assert mlp(randn(2, 16).requires_grad_()).isfinite().all()


@stops_fusing
def test_hooks_on_the_activation_and_global_ones_still_run():
    model, seen = build("llama"), []
    expected = results(model)
    fa.fuse(model)
    mlp = model.model.layers[0].mlp
    for register in (
        mlp.act_fn.register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        seen.clear()
        with register(lambda module, *_: seen.append(module)):
            assert_same(results(model), expected)
        assert mlp.act_fn in seen
    assert mlp.down_proj in seen
    assert_ran_and_same(model, expected)


def test_a_real_checkpoint_writes_the_same_text_and_learns_the_same():
    name = real_checkpoint()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt, lesson = (
        tokenizer(text, return_tensors="pt").input_ids.to(DEVICE)
        for text in ("The capital of France is", "A gate lets through what its activation allows.")
    )

    def run(prepare):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        prepare(model.to(DEVICE))
        text = tokenizer.decode(model.generate(prompt, max_new_tokens=12, do_sample=False)[0])
        optimizer, losses = torch.optim.SGD(model.train().parameters(), 2e-3), []
        for _ in range(20 if ON_GPU else 4):
            optimizer.zero_grad()
            loss = model(lesson, labels=lesson).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return text, losses

    expected_text, expected_losses = run(lambda model: None)
    with our_calls() as specs:
        text, losses = run(fa.fuse)
    assert len(specs) >= 30 * len(losses)
    assert text == expected_text and "Paris" in text
    assert losses == pytest.approx(expected_losses, rel=1e-3)
    assert losses[-1] < 0.9 * losses[0]
