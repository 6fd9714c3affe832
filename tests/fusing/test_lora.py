"""Fused MLPs whose projections are peft's LoRA layers, beside unfused twins with the same seeds."""

import copy
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from adapted import (
    BASES,
    CHANGES,
    LAYOUTS,
    SWITCHES,
    Linear,
    Sized,
    assert_as_accurate,
    doubled,
    in_4_bits,
    second_derivatives,
    varied_step,
    with_float32_adapters,
    with_hooked_bases,
)
from kinds import PROJECTIONS as ALL
from kinds import lora_layers
from kinds import with_lora as adapt
from models import assert_same, build, results
from reference import relative_error
from support import DEVICE, ON_GPU, compiled, exhaustive, fa, private, randn, tensors_kept
from twins import MLP, WIDTH, assert_alike, example, step, twins, with_forward

peft = pytest.importorskip("peft")

WHOLE = "gated silu with all the projections and their LoRA; keeps gate and up"


def pair(module=None, keep=None, **options):
    """The module with adapters, fused and unfused."""
    module = adapt(module or MLP(), **options)
    plain = copy.deepcopy(module)
    fa.fuse(module, keep=keep)
    return module, plain


def wide_tensors(module, x=None, width=WIDTH):
    """How many floating-point tensors of tokens×width backward keeps. FP8 counts for an eighth."""
    x = example(7, 4) if x is None else x
    with tensors_kept() as kept:
        module(x.requires_grad_())
    sizes = {
        t.untyped_storage().data_ptr(): t.nbytes
        for t in kept
        if t.is_floating_point() and t.shape == (len(x), t.shape[-1] // width * width)
    }
    return sum(sizes.values()) / (x[..., 0].nbytes * width)


CONFIGS = {
    "all": {},
    **{f"only {name}": {"targets": [name]} for name in ALL},
    "gate and down": {"targets": ["gate_proj", "down_proj"], "lora_dropout": 0.4},
    "ranks": {"rank_pattern": {"up_proj": 8, "down_proj": 17}, "alpha_pattern": {"gate_proj": 1}},
    "rsLoRA": {"use_rslora": True},
    "trained biases": {"bias": "all"},
    "adapters' biases": {"lora_bias": True},
    "dropout": {"lora_dropout": 0.4},
}


@pytest.mark.parametrize("config", CONFIGS)
def test_it_is_one_operation_with_pefts_results_and_masks(backend, config):
    fused, plain = pair(**CONFIGS[config])
    assert_alike(fused, plain, example(2, 3, 4))
    assert fa.explain(fused).details == {"": WHOLE} and wide_tensors(fused) == 2


@pytest.mark.parametrize("config", CONFIGS)
def test_keeping_only_the_input(short_tiles, config):
    fused, plain = pair(keep="input", **CONFIGS[config])
    # A longer input's masks are drawn tile by tile, and so differ from peft's.
    assert_alike(fused, plain, example(4 if "lora_dropout" in CONFIGS[config] else 11, 4))
    assert wide_tensors(fused) == 0


def test_masks_that_are_drawn_in_tiles_serve_backward_too(short_tiles):
    fused, _ = pair(keep="input", lora_dropout=0.4)
    trained = [p for p in fused.parameters() if p.requires_grad]

    def function(x, *_):
        torch.manual_seed(0)
        return fused(x)

    inputs = [example(11, 4).requires_grad_(), *trained]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    with tensors_kept() as kept:
        fused(inputs[0])
    assert [t.shape for t in kept if t.dtype is torch.uint8] == [(11, WIDTH // 8)]


def test_one_tile_may_follow_several(backend, short_tiles):
    """Their gradients must have one layout, since both go through the same bound steps."""
    fused, plain = pair(MLP().float(), keep="input", lora_dropout=0.4)
    step(fused, randn(11, 4))
    x = randn(4, 4) / 4
    torch.testing.assert_close(step(fused, x), step(plain, x), rtol=1e-4, atol=1e-4)


def test_fp8():
    fused, plain = pair(keep="fp8", lora_dropout=0.2)
    x = example(9, 4)
    errors = [*map(relative_error, step(fused, x), step(plain, x))]
    assert errors[0] < 1e-12 < max(errors) < 2**-3 and wide_tensors(fused) == 2 / 8


def test_it_may_be_wrapped_after_fusing():
    fused, plain = MLP(), MLP()
    plain.load_state_dict(fused.state_dict())
    fa.fuse(fused)
    for module in fused, plain:
        torch.manual_seed(0)
        adapt(module)
    assert_alike(fused, plain)
    assert wide_tensors(fused) == 2 and fused.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize(
    "way, dropout", [("eager", 0), ("eager", 0.3), exhaustive("compiled", 0), ("compiled", 0.3)]
)
def test_it_follows_every_switch(way, dropout):
    module = adapt(adapt(MLP(), lora_dropout=dropout), "other", ["up_proj", "down_proj"], r=33)
    fused, plain = module, copy.deepcopy(module)
    fa.fuse(fused)
    options = {"options": {"fallback_random": True}} if ON_GPU else {}  # Inductor draws as eager.
    call = compiled(fused, **options) if way == "compiled" else fused
    chosen = SWITCHES if way == "eager" else ["several", "disabled"]
    for name in chosen:
        for layer in lora_layers(fused) + lora_layers(plain):
            SWITCHES[name](layer)
        x = example()
        torch.testing.assert_close(step(fused, x, call), step(plain, x), msg=name)
        assert wide_tensors(fused) == 2, name


def up_first(self, x):
    up = self.up_proj(x)
    return self.down_proj(up * self.act_fn(self.gate_proj(x)))


def packed(self, x):
    gate, up = self.gate_proj(x).chunk(2, -1)
    return self.down_proj(self.act_fn(gate) * up)


def unary(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)))


@pytest.mark.parametrize(
    "forward, activation, wide",
    [(up_first, nn.SiLU, 2), (packed, nn.SiLU, 2), (unary, nn.GELU, 1), (unary, nn.ReLU, 1)],
)
def test_other_shapes_of_mlp(forward, activation, wide):
    module = with_forward(forward, MLP, act_fn=activation())
    if forward is packed:
        module.gate_proj = nn.Linear(4, 2 * WIDTH).to(DEVICE, torch.float64)
    fused, plain = pair(module, lora_dropout=0.3)
    assert_alike(fused, plain)
    assert wide_tensors(fused) == wide and "their LoRA" in fa.explain(fused).details[""]


@pytest.mark.parametrize("kind", ["llama", "phi3", "bert", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_transformers_models(kind):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.2)
    model = peft.get_peft_model(build(kind), config).train()
    expected, report = results(model), fa.fuse(model)
    assert_same(results(model), expected)
    assert (
        sum("projection" in text and "LoRA; keeps" in text for text in report.details.values()) == 2
    )
    assert not report.skipped


def saving_products():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


@pytest.mark.parametrize("keep", ["projections", "input"])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_checkpointing_and_higher_derivatives(keep, dropout):
    fused, plain = pair(keep=keep, lora_dropout=dropout)
    x = example()
    for options in {}, {"context_fn": saving_products}:
        again = partial(checkpoint, fused, use_reentrant=False, **options)
        torch.testing.assert_close(step(fused, x, again), step(plain, x))

    def batched(module):
        torch.manual_seed(0)
        out, sources = module(x), [x, *(p for p in module.parameters() if p.requires_grad)]
        return torch.vmap(partial(torch.autograd.grad, out, sources))(example(3, 5, 4))

    for gradients in partial(second_derivatives, x=x), batched:
        torch.testing.assert_close(gradients(fused), gradients(plain))


@pytest.mark.parametrize("hooked_in_forward", [True, False])
@pytest.mark.parametrize("part", ["down_proj.lora_A.default", "up_proj.base_layer"])
def test_a_hook_that_comes_or_goes_before_a_checkpoints_backward(part, hooked_in_forward):
    fused, plain = pair()
    x = example().requires_grad_()
    add_hook = partial(fused.get_submodule(part).register_forward_hook, lambda *_: None)
    handle = add_hook() if hooked_in_forward else None
    out = checkpoint(fused, x, use_reentrant=False)
    handle.remove() if hooked_in_forward else add_hook()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, plain(x))))


def test_checkpointing_does_not_repeat_the_down_product():
    fused, x = pair(r=8)[0], example().requires_grad_()

    def flops(call):
        with FlopCounterMode(display=False) as counter:
            torch.autograd.backward(call(x).sum())
        return counter.get_total_flops()

    with mock.patch.object(torch.utils.flop_counter, "ModuleTracker") as tracker:
        tracker.return_value.parents = {"Global"}  # The real one sets global hooks.
        extra = flops(partial(checkpoint, fused, use_reentrant=False)) - flops(fused)
    assert extra == 2 * 5 * (2 * 4 * WIDTH + 2 * 8 * (4 + WIDTH) + 8 * WIDTH)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_trained_base_and_an_input_that_is_written_to(requires_grad):
    fused, plain = pair(lora_dropout=0.3)

    def grads(module):
        torch.manual_seed(0)
        x = example().requires_grad_(requires_grad) * 1
        x += module(x)
        return torch.autograd.grad(x.sum(), [p for p in module.parameters() if p.requires_grad])

    torch.testing.assert_close(grads(fused), grads(plain))
    assert_alike(fused.requires_grad_(), plain.requires_grad_())


def test_no_tokens(backend):
    assert_alike(*pair(lora_dropout=0.3), example(0, 4))


@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_adapters_on_16_bit_weights_lose_no_accuracy(backend, dtype, autocast, dropout):
    tokens, hidden, width = (4500, 1024, 4096) if ON_GPU else (40, 72, 136)
    fused = adapt(Sized(hidden, width).to(DEVICE, dtype), r=16, lora_dropout=dropout)
    with_float32_adapters(fused)
    plain, x = copy.deepcopy(fused), randn(tokens, hidden, dtype=dtype)
    fa.fuse(fused)
    exact = varied_step(copy.deepcopy(plain).float(), x.float())  # float64 would draw other masks.
    with torch.autocast(DEVICE, dtype, enabled=autocast):
        actual, usual = varied_step(fused, x), varied_step(plain, x)
        assert wide_tensors(fused, x, width) == 2
    assert_as_accurate(actual, usual, exact)


@pytest.mark.parametrize("keep", ["projections", "input"])
def test_float32_weights_under_autocast(keep):
    fused, plain = pair(Sized(72, 136).to(DEVICE), keep, r=16, lora_dropout=0.1)
    x = randn(40, 72) / 8
    exact = varied_step(plain, x)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_as_accurate(varied_step(fused, x), varied_step(plain, x), exact)


# The adapters' options; the factors for x, lora_A, lora_B and the output's gradient.
NEAR_OVERFLOW = {
    "a fresh adapter on a large input": ({"lora_alpha": 256}, 2000, 1, 0, 1e-4),
    "a large lora_B": ({"lora_alpha": 256}, 1, 1e-4, 8000, 1e-4),
    "a large lora_A": ({"lora_alpha": 256}, 1e-3, 8000, 1e-3, 1e-3),
    "a small scaling on a large gradient": ({"lora_alpha": 0.05}, 1, 100, 1e-2, 300),
    "the same, into lora_A": ({"lora_alpha": 0.05}, 1, 1e-2, 100, 300),
    "strong dropout": ({"lora_alpha": 256, "lora_dropout": 0.75}, 700, 1, 0, 1e-4),
}


@pytest.mark.parametrize("route", ["projections", exhaustive("input"), "hooked"])
@pytest.mark.parametrize("target", ["gate_proj", "down_proj"])
@pytest.mark.parametrize("case", NEAR_OVERFLOW)
def test_float16_is_finite_wherever_pefts_is(backend, case, target, route):
    """Each factor is doubled until peft itself overflows."""
    options, x_factor, a_factor, b_factor, grad_factor = NEAR_OVERFLOW[case]
    module = Sized(16, 32).to(DEVICE)
    module = with_hooked_bases(module) if route == "hooked" else module
    module, layer = adapt(module, targets=[target], r=8, **options), getattr(module, target)
    layer.lora_A.default.weight.data *= a_factor
    layer.lora_B.default.weight.data *= b_factor
    fused, plain = twins(module, keep="input" if route == "input" else None)
    x, grad = randn(12, 16) * x_factor ** (0.5 if x_factor > 1 else 1), randn(12, 16) * grad_factor

    def outcome(module, factor):
        torch.manual_seed(0)
        with torch.autocast(DEVICE, torch.float16):
            out = module(x * factor)
        sources = [p for p in module.parameters() if p.requires_grad]
        return [out, *torch.autograd.grad(out, sources, grad.half())]

    factors = [2 ** (n / 2) for n in range(-8, 30)]
    finite = [f for f in factors if all(y.isfinite().all() for y in outcome(plain, f))]
    assert finite and finite[-1] < factors[-1]
    for actual, expected in zip(outcome(fused, finite[-1]), outcome(plain, finite[-1])):
        assert torch.equal(actual, expected) or relative_error(actual, expected) < 0.05


def test_float16_adapters_with_different_scalings():
    module = adapt(adapt(Sized(16, 32).to(DEVICE), r=8), "other", r=8, lora_alpha=20)
    for layer in lora_layers(module):
        layer.set_adapter(["default", "other"])
    (fused, plain), x = twins(module), randn(40, 16) / 8
    exact = varied_step(plain, x)
    with torch.autocast(DEVICE, torch.float16):
        assert_as_accurate(varied_step(fused, x), varied_step(plain, x), exact)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dropout_draws_pefts_masks_whatever_the_inputs_layout(layout):
    x, modules = example(4, 600, 4), pair(lora_dropout=0.4)
    results = [step(m, x, lambda x, m=m: m(LAYOUTS[layout](x))) for m in modules]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("base", BASES)
@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_bases_that_must_be_called_keep_two_wide_tensors_too(base, dropout):
    module = adapt(BASES[base](Sized(64, 192).to(DEVICE)), lora_dropout=dropout).train()
    x = randn(7, 64)
    expected, before = step(module, x), wide_tensors(module, x, 192)
    details = fa.fuse(module).details[""]
    # 8-bit layers round their input, and the gradient, to float16.
    assert max(map(relative_error, step(module, x), expected)) < (2e-3 if "8" in base else 1e-5)
    assert wide_tensors(module, x, 192) == 2 < before
    # The first report assumes many tokens, on which a GPU decodes 4 bits.
    called = "the down projection's LoRA; keeps gate and up (gate_proj is called, because"
    assert ("all the 4-bit projections" if ON_GPU and base == "4 bits" else called) in details


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_beside_4_bit_layers_every_adapter_is_ours(backend, dtype, dropout):
    """`prepare_model_for_kbit_training` leaves the MLP's input in float32."""
    if backend == "triton" and not ON_GPU and dtype is torch.bfloat16:
        pytest.skip("the interpreter does not round to bfloat16 as a GPU does")
    module = adapt(in_4_bits(Sized(64, 192).to(DEVICE)), r=16, lora_dropout=dropout).train()
    x, narrow = randn(2, 31, 64) / 8, torch.bfloat16 if dtype is torch.bfloat16 else torch.float16
    with torch.autocast(DEVICE, narrow):
        usual = varied_step(module, x.to(dtype))
        fa.fuse(module)
        for call in module, partial(checkpoint, module, use_reentrant=False):
            torch.manual_seed(2)
            signs = randn(*x.shape).sign()
            actual = step(
                module, x.to(dtype), lambda x, call=call, s=signs: (y := call(x)) * s.to(y.dtype)
            )
            assert [y.dtype for y in actual] == [y.dtype for y in usual]
            assert max(map(relative_error, actual, usual)) < 4 * torch.finfo(narrow).eps
    assert "the first projections' and the down projection's LoRA" in fa.explain(module).details[""]


def test_beside_4_bit_layers_a_watched_backward_and_a_hook_on_a_base():
    module = adapt(in_4_bits(Sized(64, 192).to(DEVICE))).train()
    x = randn(7, 64) / 8  # The sine in `step` would magnify the rounding of a large output.
    expected = step(module, x)
    fa.fuse(module)
    with (
        mock.patch.object(torch.utils.flop_counter, "ModuleTracker"),
        FlopCounterMode(display=False),
    ):
        assert max(map(relative_error, step(module, x), expected)) < 1e-5
    step(module, x)
    module.up_proj.base_layer.register_forward_hook(doubled)
    actual = step(module, x)
    assert "the first projections'" not in fa.explain(module).details[""]
    fa.unfuse(module)
    assert max(map(relative_error, actual, step(module, x))) < 1e-5


def test_float32_adapters_without_autocast_keep_only_the_input():
    fused = adapt(Sized(72, 136).to(DEVICE, torch.bfloat16), r=16)
    fa.fuse(with_float32_adapters(fused), keep="input")
    assert wide_tensors(fused, randn(40, 72, dtype=torch.bfloat16), 136) == 0
    assert fa.explain(fused).details[""].endswith("keeps only its input")


@pytest.mark.filterwarnings("error:fused-activations")
def test_a_scaling_that_changes_on_every_call_stays_fused():
    fused, plain = pair()
    for _ in range(12):
        for layer in lora_layers(fused) + lora_layers(plain):
            layer.scale_layer(0.9)
        assert_alike(fused, plain)
    assert wide_tensors(fused) == 2


def test_frozen_lora_as_get_no_gradient_and_second_derivatives_use_the_forwards_adapters():
    modules, x = pair(lora_dropout=0.3), example().requires_grad_()

    def second(module):
        module.gate_proj.lora_A.requires_grad_(False), module.down_proj.lora_A.requires_grad_(False)
        torch.manual_seed(0)
        trained, out = [p for p in module.parameters() if p.requires_grad], module(x)
        vector_to_parameters(2 * parameters_to_vector(module.parameters()), module.parameters())
        (slope,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *trained])

    torch.testing.assert_close(*map(second, modules))


def test_a_called_base_under_autocast_and_compile():
    module, x = adapt(with_hooked_bases(Sized(64, 192).to(DEVICE)), r=16), randn(70, 64) / 8
    exact = varied_step(module, x)
    with torch.autocast(DEVICE, torch.bfloat16):
        usual = varied_step(module, x)
        fa.fuse(module)
        for call in module, compiled(module):
            assert_as_accurate(varied_step(call, x), usual, exact)


def test_dora_is_called_and_the_report_says_so():
    fused, plain = pair(use_dora=True)
    assert_alike(fused, plain)
    assert wide_tensors(fused) == wide_tensors(plain) - 1
    assert fa.explain(fused).details[""] == (
        "gated silu; keeps gate and up, and the next layer may keep their product "
        "(gate_proj is called, because it has DoRA or another variant of LoRA)"
    )


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["up_proj", "down_proj"])
def test_a_layer_that_does_anything_else_is_called(change, name):
    fused, plain = pair()
    for _ in range(3):  # By then a guard has taken the place of reading the layers.
        fused(example())
    for module in fused, plain:
        torch.manual_seed(0)
        CHANGES[change](getattr(module, name))
    assert_alike(fused, plain)
    assert f"({name} is called, because " in fa.explain(fused).details[""]


def test_a_patch_of_pefts_class_is_noticed_and_so_is_its_end():
    fused, plain = pair()
    for _ in range(3):
        fused(example())
    with mock.patch.object(Linear, "_cast_input_dtype", lambda self, x, dtype: x.tanh()):
        assert_alike(fused, plain)
    assert wide_tensors(fused) == 2


def test_an_excluded_layer_is_called():
    module = adapt(MLP())
    assert "LoRA" not in fa.fuse(module, exclude=["down_proj"]).details[""]


def test_a_trial_draws_no_random_number_and_does_not_import_peft():
    fused, plain = pair(lora_dropout=0.3)
    private("_fusing.peers.lora")._verdicts.entries.clear()
    with mock.patch.dict(sys.modules, peft=None):
        assert_alike(fused, plain)
        assert wide_tensors(fused) == 2
