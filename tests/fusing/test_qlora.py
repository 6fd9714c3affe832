"""MLPs and LoRA layers on bitsandbytes' 4-bit weights, beside bitsandbytes' and peft's own code."""

import copy
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from adapted import (
    Sized,
    assert_as_accurate,
    in_4_bits,
    second_derivatives,
    varied_step,
    with_float32_adapters,
)
from kinds import with_lora
from models import build, results
from reference import relative_error
from support import (
    DEVICE,
    ON_GPU,
    compiled,
    fa,
    forget_plans,
    private,
    randn,
    tensors_kept,
    triton_only,
)
from twins import step, with_forward

peft, bnb = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
linears = private("_fusing.peers.linears")

TOKENS, HIDDEN, WIDTH = (1100, 512, 1536) if ON_GPU else (20, 32, 64)
NARROW = torch.bfloat16 if ON_GPU else torch.float16  # The interpreter rounds bfloat16 otherwise.
DECODES = {
    "MLP": "gated silu with all the 4-bit projections and their LoRA; keeps gate and up",
    "frozen MLP": "gated silu with all the 4-bit projections; keeps gate and up",
    "layer": "the 4-bit layer and its LoRA; keeps its input",
}
every_kind = pytest.mark.parametrize("kind", DECODES)


@pytest.fixture(autouse=True)
def few_tokens(monkeypatch):
    monkeypatch.setattr(linears, "FEW_TOKENS", 8)


def module_of(kind, compute=torch.float32, bias=False, lora=None, **options):
    torch.manual_seed(0)
    module = Sized(HIDDEN, WIDTH, bias)
    module = nn.Sequential(nn.Linear(HIDDEN, HIDDEN, bias)) if kind == "layer" else module
    module = in_4_bits(module.to(compute), compute, **options).requires_grad_(False)
    if kind != "frozen MLP":
        targets = {"targets": ["0"]} if kind == "layer" else {}
        with_float32_adapters(with_lora(module, **{"r": 16, **targets, **(lora or {})}))
    return module.train()


def details(module):
    (text,) = fa.explain(module).details.values()
    return text


def assert_close_to_unfused(module, x, call=None, tolerance=1e-5, **options):
    """It leaves the module fused."""
    fa.unfuse(module)
    expected = step(module, x)
    fa.fuse(module, **options)
    for _ in range(3):  # The third is replayed, behind a guard.
        assert max(map(relative_error, step(module, x, call), expected)) < tolerance


FORMATS = {
    "nf4, doubly": {},
    "fp4": {"quant_type": "fp4", "compress_statistics": False},
    "stored as float32": {"quant_storage": torch.float32},
    "biases": {"bias": True},
}


@triton_only
@pytest.mark.parametrize("format", FORMATS)
@every_kind
def test_it_is_one_operation_that_decodes_each_weight_once_a_pass(backend, launches, kind, format):
    module, x = module_of(kind, **FORMATS[format]), randn(2, TOKENS // 2, HIDDEN) / 4
    assert fa.fuse(module).details.popitem()[1] == DECODES[kind]
    assert_close_to_unfused(module, x)
    assert details(module) == DECODES[kind]
    launches.clear()
    module(x.requires_grad_()).sum().backward()
    assert launches["dequantize_4bit"] == (2 if kind == "layer" else 6)


LORAS = {
    "dropout": {"lora_dropout": 0.3},
    "only on up": {"targets": ["up_proj"]},
    "only on down": {"targets": ["down_proj"], "lora_dropout": 0.3},
}


@triton_only
@pytest.mark.parametrize("lora", LORAS)
@pytest.mark.parametrize("way", ["checkpointed", "input", "fp8"])
def test_other_adapters_and_what_is_kept(backend, way, lora):
    module, x = module_of("MLP", lora=LORAS[lora]), randn(TOKENS, HIDDEN) / 4
    call = partial(checkpoint, module, use_reentrant=False) if way == "checkpointed" else None
    keep = "projections" if call else way
    assert_close_to_unfused(module, x, call, 2**-3 if way == "fp8" else 1e-5, keep=keep)
    assert "all the 4-bit projections" in details(module)


@triton_only
def test_tiles_and_second_derivatives(backend, short_tiles):
    """bitsandbytes' backward is differentiable, since it is a matmul."""
    module, x = module_of("MLP"), randn(10, HIDDEN) / 4
    assert_close_to_unfused(module, x, keep="input")

    second = partial(second_derivatives, module, x)
    actual = [second(), fa.fuse(module) and second()]
    fa.unfuse(module)
    assert max(relative_error(a, b) for each in actual for a, b in zip(each, second())) < 1e-5


@triton_only
@pytest.mark.parametrize("kind", ["MLP", "frozen MLP"])
def test_gate_and_up_may_be_decoded_for_one_step_as_on_hopper(backend, kind, monkeypatch):
    monkeypatch.setattr(private("_mlp.passes"), "hopper_processors", lambda device: 132)
    forget_plans()
    assert_close_to_unfused(module_of(kind, bias=True), randn(TOKENS, HIDDEN) / 4)
    forget_plans()


@triton_only
@pytest.mark.parametrize("tokens", [4, TOKENS])
def test_a_power_that_autocast_widens_gives_the_output_its_dtype(backend, tokens):
    """Only a GPU's autocast widens it."""
    module, x = module_of("MLP", NARROW), randn(tokens, HIDDEN).to(NARROW) / 4
    module.act_fn = with_forward(lambda self, x: x.relu().square())
    with torch.autocast(DEVICE, NARROW):
        expected = module(x)
        assert fa.fuse(module).fused
        torch.testing.assert_close(module(x), expected, rtol=0.05, atol=0.01)


@triton_only
def test_compiled_autograd(backend):
    module, x = module_of("layer"), randn(TOKENS, HIDDEN).requires_grad_()
    sources = [x, *(p for p in module.parameters() if p.requires_grad)]
    expected = torch.autograd.grad(module(x).sum(), sources)
    fa.fuse(module)
    out = module(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        out.backward()
    assert max(map(relative_error, [source.grad for source in sources], expected)) < 1e-5


def in_float32(module):
    """A twin with the same weights, decoded, which computes in float32."""
    twin = copy.deepcopy(module)
    for each in twin.modules():
        if isinstance(each, bnb.nn.Linear4bit):
            each.compute_dtype = each.weight.quant_state.dtype = torch.float32
    return twin


@triton_only
@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("is_prepared", [True, False])
@every_kind
def test_16_bit_compute_loses_no_accuracy(backend, kind, is_prepared, autocast, dropout):
    """`prepare_model_for_kbit_training` leaves the input in float32."""
    module = module_of(kind, NARROW, lora={"lora_dropout": dropout})
    x = randn(TOKENS, HIDDEN).to(torch.float32 if is_prepared else NARROW)
    exact = varied_step(in_float32(module), x.float())
    with torch.autocast(DEVICE, NARROW, enabled=autocast):
        usual = varied_step(module, x)
        fa.fuse(module)
        actual = varied_step(module, x)
    assert details(module) == DECODES[kind]
    assert max(map(relative_error, actual, usual)) < 4 * torch.finfo(NARROW).eps
    assert_as_accurate(actual, usual, exact)


@triton_only
@every_kind
def test_no_decoded_weight_is_saved_or_outlives_its_gemm(backend, kind, monkeypatch):
    step, decoded, alive = private("_quantized.four_bits").DEQUANTIZE_4BIT, [], []

    def spy(format, tensors):
        alive.append(sum(ref() is not None for ref in decoded))
        (weight,) = step.expression(format, tensors)  # The interpreter would keep it in a cycle.
        decoded.append(weakref.ref(weight.untyped_storage()))
        return (weight,)

    monkeypatch.setattr(step, "on_triton", lambda format, tensors: partial(spy, format))
    forget_plans()
    module, x = module_of(kind), randn(TOKENS, HIDDEN).requires_grad_()
    fa.fuse(module)
    for _ in "recorded", "replayed":
        with tensors_kept() as kept:
            out = module(x)
        assert all(ref() is None for ref in decoded)
        # The 4-bit weights do not go through the hooks, which might offload them.
        assert all(t.is_floating_point() for t in kept)
        out.sum().backward()
    forget_plans()
    assert alive and max(alive) <= ON_GPU  # On Hopper, gate and up are one GEMM.


@triton_only
@every_kind
def test_few_tokens_go_to_bitsandbytes(backend, launches, kind):
    module = module_of(kind)
    assert_close_to_unfused(module, randn(2, 4, HIDDEN) / 4)
    assert "bitsandbytes took its last call" in details(module) and not launches["dequantize_4bit"]
    module(randn(9, HIDDEN))
    assert details(module) == DECODES[kind]


@triton_only
@pytest.mark.parametrize("processors, few", [(0, 512), (132, 64)], ids=["others", "Hopper"])
def test_how_many_tokens_are_few(backend, monkeypatch, processors, few):
    monkeypatch.undo()
    monkeypatch.setattr(linears, "hopper_processors", lambda device: processors)
    layer = module_of("layer")[0].base_layer
    formats = [linears.four_bit_linear(layer, randn(n, HIDDEN))[0] for n in (few, few + 1)]
    assert formats[0] is None and formats[1].shape == (HIDDEN, HIDDEN)


@every_kind
def test_without_triton_and_under_compile_bitsandbytes_decodes(kind):
    module, x = module_of(kind), randn(TOKENS, HIDDEN) / 4
    with fa.use_backend("torch"):
        assert_close_to_unfused(module, x)
        assert "has 4 bits, which we decode only with Triton" in details(module)
        if kind == "MLP":
            assert_close_to_unfused(module, x, compiled(module))


def requantized(layer):
    new = in_4_bits(nn.Sequential(nn.Linear(HIDDEN, layer.out_features, False)), quant_type="fp4")
    layer.weight = new[0].weight


CHANGES = {
    "another weight": requantized,
    "other scales": lambda layer: layer.weight.quant_state.offset.mul_(2),
    "another dtype": lambda layer: setattr(layer, "compute_dtype", NARROW),
    "a hook": lambda layer: layer.register_forward_hook(lambda module, inputs, out: 2 * out),
    "a bias": lambda layer: setattr(layer, "bias", nn.Parameter(randn(layer.out_features), False)),
    "an unknown layout": lambda layer: setattr(layer.weight.quant_state, "is_shuffled", True),
    "Unsloth's note": lambda layer: setattr(layer.weight.quant_state, "_unsloth_gemv_rows", 4),
}


@triton_only
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", ["frozen MLP", "layer"])
def test_a_change_to_a_4_bit_layer_is_noticed(backend, kind, change):
    module, x = module_of(kind), randn(TOKENS, HIDDEN) / 4
    assert_close_to_unfused(module, x)
    CHANGES[change](module[0].base_layer if kind == "layer" else module.up_proj)
    actual, is_decoded = step(module, x), details(module) == DECODES[kind]
    fa.unfuse(module)
    tolerance = 2 * torch.finfo(NARROW).eps if change == "another dtype" else 1e-5
    assert max(map(relative_error, actual, step(module, x))) < tolerance
    # The layers of an MLP must agree in their dtype.
    called = ["a hook", "an unknown layout", *["another dtype"] * (kind != "layer")]
    assert is_decoded == (change not in called)


@triton_only
def test_the_usual_recipe_on_a_model_that_transformers_has_loaded(backend, tmp_path):
    transformers = pytest.importorskip("transformers")
    build("llama", hidden_size=64, intermediate_size=64, num_hidden_layers=1).save_pretrained(
        tmp_path
    )
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=NARROW,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, dtype=NARROW, device_map={"": DEVICE}
    )
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), lora).train()
    before = copy.deepcopy(model.state_dict())
    with torch.autocast(DEVICE, NARROW):
        expected = results(model)
        fa.fuse(model)
        actual = results(model)
    assert [*fa.explain(model).details.values()] == [DECODES["layer"]] * 4 + [DECODES["MLP"]]
    assert [y.dtype for y in actual] == [y.dtype for y in expected]
    assert max(map(relative_error, actual, expected)) < 16 * torch.finfo(NARROW).eps
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
