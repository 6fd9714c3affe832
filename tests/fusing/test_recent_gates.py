"""Gates that clamp after the activation or soft-cap it, and activations with a parameter."""

import math
from inspect import signature

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models import assert_same, our_calls, transformers
from oracles import soft_cap
from reference import relative_error
from support import DEVICE, compiled, fa, private, randn, triton_only, value_and_grads
from twins import MLP, WIDTH, assert_alike, example, twins, wide_tensors, with_forward

SIZES = {"hidden_size": 4, "intermediate_size": WIDTH, "moe_intermediate_size": WIDTH}
CLAMPED = fa.Gating("silu", activation_clamp=(None, 0.5), up_clamp=(-0.5, 0.5))
LIMITS = {"swiglu_limits": [0.5], "swiglu_limits_shared": [0.5], "num_local_experts": 3}
CAPS = {"mlp_gate_softcap": 2.0, "mlp_up_softcap": 0.5, "n_routed_experts": 3}
# Each has its folder in transformers, its configuration's class and settings, and its gate.
MODELS = {
    "Step3p7": ("step3p7", "Step3p7TextConfig", LIMITS, CLAMPED),
    "BailingHybrid": ("bailing_hybrid", "BailingHybridConfig", LIMITS, CLAMPED),
    "Inkling2": ("inkling2", "Inkling2TextConfig", CAPS, fa.Gating("situ", beta=2, up_softcap=0.5)),
}


def built(model, part):
    folder, config, settings, _ = MODELS[model]
    code = pytest.importorskip(f"transformers.models.{folder}.modeling_{folder}")
    config = getattr(transformers, config)()
    for key, value in (SIZES | settings).items():
        setattr(config, key, value)
    kind, arguments = getattr(code, model + part), {"layer_idx": 0, "swiglu_limit": 0.5}
    module = kind(config, **{k: v for k, v in arguments.items() if k in signature(kind).parameters})
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module.to(DEVICE)


def assert_only(specs, gating):
    expected = private("_core.gating").gating_spec(gating)
    assert {(spec.activation, spec.options) for spec in specs} == {
        (expected.activation, expected.options)
    }


@pytest.mark.parametrize("model", ["Step3p7", "BailingHybrid"])
def test_the_mlps(backend, model):
    fused, plain = twins(built(model, "MLP").double())
    with our_calls() as specs:
        assert_alike(fused, plain)
    assert_only(specs, CLAMPED)
    assert wide_tensors(fused) == 2
    fused.limit = plain.limit = math.inf
    assert_alike(fused, plain)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_the_experts(backend, model, implementation):
    experts = built(model, "Experts")
    if not hasattr(experts, "config"):
        pytest.skip("in this release of transformers they have no choice of implementation")
    experts.config._experts_implementation = implementation
    fused, plain = twins(experts)
    assert "all the experts' projections" in fa.explain(fused).details[""]
    x, index, weights = randn(6, 4), randn(6, 3).topk(2).indices, randn(6, 2)

    def step(module):
        leaves = [t.clone().requires_grad_() for t in (x, weights)]
        out = module(leaves[0], index, leaves[1])
        return [out, *torch.autograd.grad(out.sin().sum(), [*leaves, *module.parameters()])]

    with our_calls() as specs:
        assert_same(step(fused), step(plain))
    assert_only(specs, MODELS[model][3])


@triton_only
def test_a_gate_that_computes_in_float32_stays_as_accurate(backend):
    fused, plain = (experts._apply_gate for experts in twins(built("Inkling2", "Experts")))
    x = 3 * randn(8, 128, dtype=torch.float16)
    with our_calls() as specs:
        actual = value_and_grads(fused, [x])
    assert_only(specs, MODELS["Inkling2"][3])
    usual, true = (value_and_grads(plain, [given]) for given in (x, x.float()))
    for ours, theirs, exact in zip(actual, usual, true):
        assert ours.dtype is theirs.dtype
        assert relative_error(ours, exact) < 1.01 * relative_error(theirs, exact)


ACTIVATIONS = [
    (nn.Softplus(beta=100, threshold=50), fa.Gating("softplus", beta=100)),
    (nn.LeakyReLU(), fa.Gating("leaky_relu")),
    (nn.LeakyReLU(0.3, inplace=True), fa.Gating("leaky_relu", negative_slope=0.3)),
    (nn.Threshold(0.25, 0), fa.Gating("fatrelu", threshold=0.25)),
    (fa.Activation("situ", beta=3), fa.Gating("situ", beta=3)),
    (lambda x: soft_cap(x, 3.0) * x.sigmoid(), fa.Gating("situ", beta=3)),
    (torch.sin, fa.Gating("sin")),
    (lambda x: torch.cos(30 * x), fa.Gating("cos", gate_scale=30)),
    (lambda x: F.gelu(x).clamp(-0.1, 1), fa.Gating("gelu", activation_clamp=(-0.1, 1))),
]


@pytest.mark.parametrize(
    "activation, gating", ACTIVATIONS, ids=lambda x: getattr(x, "activation", "")
)
def test_an_activation_and_its_parameter_are_recognised(backend, activation, gating):
    fused, plain = twins(MLP(activation))
    with our_calls() as specs:
        assert_alike(fused, plain)
    assert_only(specs, gating)
    assert wide_tensors(fused) == 2


@pytest.mark.parametrize(
    "activation",
    [nn.Threshold(0.25, 1), nn.Softplus(threshold=1), lambda x: soft_cap(x, 3.0) * (2 * x).tanh()],
)
def test_near_misses_are_left_alone(activation):
    fused, plain = twins(MLP(activation).float())
    assert not fa.explain(fused).fused
    x = randn(5, 4)
    assert torch.equal(fused(x), plain(x))


@pytest.mark.filterwarnings("ignore:fused-activations has stopped")
def test_torchs_softplus_is_ours_only_where_rounding_hides_its_threshold():
    for dtype, is_ours in (torch.float32, True), (torch.float64, False):
        fused, plain = twins(MLP(nn.Softplus(beta=100)).to(dtype))
        x = example().to(dtype)
        with our_calls() as specs:
            actual = value_and_grads(fused, [x])
        assert [spec.options.parameter for spec in specs] == [100] * is_ours
        tolerance = 1e-5 if is_ours else 0
        torch.testing.assert_close(actual, value_and_grads(plain, [x]), rtol=0, atol=tolerance)


def test_a_parameter_that_changes_later_is_followed_also_when_compiled():
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * soft_cap(self.up_proj(x), self.cap))

    fused, plain = twins(with_forward(forward, MLP, act_fn=nn.LeakyReLU(), cap=1.0))
    function, x = compiled(fused), example()
    for slope, cap in (0.1, 0.5), (0.3, 2.0):
        for module in fused, plain:
            module.act_fn.negative_slope, module.cap = slope, cap
        with our_calls() as specs:
            assert_alike(fused, plain)
        assert_only(specs, fa.Gating("leaky_relu", negative_slope=slope, up_softcap=cap))
        torch.testing.assert_close(value_and_grads(function, [x]), value_and_grads(plain, [x]))
