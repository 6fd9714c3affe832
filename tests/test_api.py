"""The public names, and bad input."""

import inspect
import math

import pytest
import torch

from support import DEVICE, assert_identical, fa, public_names, randn, tensor

FUNCTIONS = {
    "Activation": "name parameter",
    "Gating": "activation gate_clamp up_clamp up_offset gate_scale scale activation_clamp "
    "up_softcap alpha beta threshold negative_slope",
    "Report": "fused skipped details",
    "activate": "x activation parameter",
    "backend": "x",
    "derivative": "x activation order parameter",
    "fuse": "model cache_quantized_input keep exclude",
    "explain": "model",
    "unfuse": "model",
    "gated": "gate up activation row_scale",
    "gated_quantized": "gate up format activation tensor_scale swizzle",
    "gated_fp8": "gate up activation group_size scale",
    "gated_linear": "gate up weight bias activation cache_quantized_input",
    "gated_mlp": "x gate_weight up_weight down_weight activation gate_bias up_bias down_bias keep",
    "gated_experts": "x index weights gate_up_weight down_weight activation gate_up_bias down_bias "
    "layout keep",
    "mlp": "x up_weight down_weight activation up_bias down_bias keep",
    "kernel_mapping": "",
    "gated_packed": "x activation layout dim block row_scale",
    "gelu": "x approximate",
    "glu": "x dim",
    "gelu_mul": "gate up approximate",
    "hessian": "model x",
    "laplacian": "model x dims weights",
    "partials": "model x requests",
    "sigmoid": "x",
    "silu": "x",
    "silu_mul": "gate up",
    "use_backend": "name",
}
CLASSES = {
    "FusedSiLU": "ctx x",
    "FusedSiLU_deriv_1": "ctx x",
    "FusedSiLU_deriv_2": "ctx x",
    "FusedSiLU_deriv_3": "ctx x",
    "GELUMul": "ctx a b",
    "LigerGELUMulFunction": "ctx a b",
    "LigerSiLUMulFunction": "ctx a b gate_multiplier down_multiplier",
    "SiLUMul": "ctx a b gate_multiplier down_multiplier",
    "Sigmoid": "ctx x",
}


def test_the_public_names_and_their_arguments():
    assert public_names(fa) == set(fa.__all__) == {*FUNCTIONS, *CLASSES, "compat", "layers", "te"}
    for name, arguments in FUNCTIONS.items():
        assert list(inspect.signature(getattr(fa, name)).parameters) == arguments.split()
    for name, arguments in CLASSES.items():
        assert issubclass(getattr(fa, name), torch.autograd.Function)
        assert list(inspect.signature(getattr(fa, name).forward).parameters) == arguments.split()
    assert fa.LigerSiLUMulFunction is fa.SiLUMul
    assert fa.LigerGELUMulFunction is fa.GELUMul


@pytest.mark.parametrize("alias, name", [("swish", "silu"), ("relu2", "squared_relu")])
def test_aliases(alias, name):
    x = randn(9)
    assert_identical(fa.activate(x, alias), fa.activate(x, name))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64], ids=str)
def test_sigmoid_takes_integers_and_bools(backend, dtype):
    x = tensor([0, 1], dtype)
    for function in fa.sigmoid, fa.Sigmoid.apply:
        torch.testing.assert_close(function(x), torch.sigmoid(x))


def test_multipliers_may_be_integers_or_keywords(backend):
    a, b = randn(2, 5)
    expected = fa.SiLUMul.apply(a, b, 1.0, 3.0)
    assert_identical(fa.SiLUMul.apply(a, b, 1, 3), expected)
    out = fa.SiLUMul.apply(a.requires_grad_(), down_multiplier=3.0, b=b.requires_grad_())
    assert_identical(out, expected)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), b)[0], 3 * fa.silu(a))


def test_a_multiplier_may_be_a_tensor_unless_it_needs_a_gradient(backend):
    a, b = randn(2, 5)
    learned = tensor([3.0]).requires_grad_()
    expected = fa.SiLUMul.apply(a, b, 0.5, 3.0)
    assert_identical(fa.SiLUMul.apply(a, b, torch.tensor(0.5), learned.detach()), expected)
    with torch.no_grad():
        assert_identical(fa.SiLUMul.apply(a, b, 0.5, learned), expected)
    with pytest.raises(ValueError, match="down_multiplier gets no gradient, but requires one"):
        fa.SiLUMul.apply(a, b, 0.5, learned)


X = torch.ones(2, 3, device=DEVICE)
BAD_TYPES = [
    (lambda: fa.silu([1.0]), "x must be a torch.Tensor, got list"),
    (lambda: fa.backend("cuda"), "x must be a torch.Tensor, got str"),
    (lambda: fa.silu_mul(X, 2.0), "up must be a torch.Tensor, got float"),
    (lambda: fa.GELUMul.apply(X, None), "b must be a torch.Tensor, got NoneType"),
    (lambda: fa.silu(X.long()), "x must be float16, bfloat16, float32 or float64, got torch.int64"),
    (lambda: fa.FusedSiLU.apply(X.bool()), "x must be float16.* got torch.bool"),
    (lambda: fa.sigmoid(X.cfloat()), "x must be float16.* got torch.complex64"),
    (lambda: fa.gelu_mul(X.int(), X), "gate must be float16.* got torch.int32"),
    (lambda: fa.SiLUMul.apply(X, X.to(torch.float8_e5m2)), "b must be .* got torch.float8_e5m2"),
    (lambda: fa.silu(X.to_sparse()), "x must be a strided tensor, got a torch.sparse_coo"),
    (lambda: fa.silu(torch.nested.as_nested_tensor(X, layout=torch.jagged)), "x .* got a nested"),
    (lambda: fa.activate(X, "silu", beta=2), "silu takes no parameter, got beta"),
    (lambda: fa.Gating("situ", alpha=2), "situ takes only the parameter beta, got alpha"),
    (lambda: fa.derivative(X, "softplus", betta=2), "takes only the parameter beta, got betta"),
    (lambda: fa.Activation("fatrelu", threshold=X.sum()), "threshold must be a real number, got T"),
    (lambda: fa.gated(X, X, row_scale=2.0), "row_scale must be a torch.Tensor, got float"),
    (lambda: fa.gated(X, X, row_scale=X[:, 0].int()), "row_scale must be float16.* got torch.int"),
    (lambda: fa.gated_packed(X.T, block=2.0), "block must be an integer, got float"),
    (lambda: fa.SiLUMul.apply(X, X, 1, "2"), "down_multiplier must be a real number, got str"),
    (lambda: fa.gelu_mul(X, X, True), "approximate must be one of 'tanh', 'none', got True"),
    (lambda: fa.SiLUMul.apply(X, X, scale=2), "scale"),
    (lambda: fa.activate(X, fa.Gating()), "activation must be one of 'sigmoid', .* got Gating"),
    (lambda: fa.activate(X.int(), "sigmoid"), "x must be float16.* got torch.int32"),
    (lambda: fa.gated(X, X, torch.relu), "activation must be a name or a Gating, got <built-in"),
    (lambda: fa.gated_packed(None), "x must be a torch.Tensor, got NoneType"),
    (lambda: fa.derivative(X, "silu", 2.0), "order must be an integer, got float"),
    (lambda: fa.derivative(X.int(), "silu"), "x must be float16.* got torch.int32"),
    (lambda: torch.vmap(fa.silu)(X.int()), "x must be float16.* got torch.int32"),
    (lambda: fa.glu(X, 0.0), "dim must be an integer, got float"),
    (lambda: fa.glu(X, False), "dim must be an integer, got bool"),
    (lambda: fa.Gating(gate_clamp=7), r"gate_clamp must be a pair \(low, high\) .* got 7"),
    (lambda: fa.Gating(up_clamp=(0, "7")), r"up_clamp\[1\] must be a real number, got str"),
    (lambda: fa.Gating(scale=X.sum()), "scale must be a real number, got Tensor"),
    (lambda: fa.te.ReLU()([1.0]), "x must be a torch.Tensor, got list"),
    (lambda: torch.autocast(DEVICE)(fa.te.ReLU())(X.int()), "x must be float16.* got torch.int32"),
    (lambda: fa.te.ReLU(cache_quantized_input="no"), "cache_quantized_input must be True or Fal"),
    (lambda: fa.te.ClampedSwiGLU(None), "clamp_value must be a real number, got NoneType"),
]
BAD_VALUES = [
    (lambda: fa.silu_mul(X, X.T), r"gate and up .* broadcast, got \(2, 3\) and \(3, 2\)"),
    (lambda: fa.SiLUMul.apply(X[:0], X), r"a and b .* broadcast, got \(0, 3\) and \(2, 3\)"),
    (lambda: fa.gelu_mul(X, X.to("meta")), f"gate and up .* same device, got {DEVICE}.* and meta"),
    (lambda: fa.gelu_mul(X, X, "erf"), "approximate must be one of 'tanh', 'none', got 'erf'"),
    (lambda: fa.SiLUMul.apply(X, X, math.nan), "gate_multiplier must be finite, got nan"),
    (lambda: fa.use_backend("cuda"), "name must be one of 'triton', 'torch', got 'cuda'"),
    (
        lambda: fa.activate(X, "mish"),
        "activation must be one of 'sigmoid', .*'cos', got 'mish'",
    ),
    (lambda: fa.gated(X, X, "SiLU"), "activation must be one of .* got 'SiLU'"),
    (lambda: fa.derivative(X, "mish"), "activation must be one of .* got 'mish'"),
    (lambda: fa.derivative(X, "silu", -1), "order must be 0 or more, got -1"),
    (lambda: torch.vmap(fa.glu)(X), r"even size along dim -1, got 3 in shape \(3,\)"),
    (lambda: fa.Gating("mish"), "activation must be one of .* got 'mish'"),
    (lambda: fa.Activation("mish"), "name must be one of .* got 'mish'"),
    (lambda: fa.gelu(X, "erf"), "approximate must be one of 'tanh', 'none', got 'erf'"),
    (lambda: fa.gated_packed(X, layout="up"), "layout must be one of 'gate_first', .* got 'up'"),
    (lambda: fa.gated_packed(X), r"x must have an even size along dim -1, got 3 in shape \(2, 3\)"),
    (lambda: fa.te.SwiGLU()(X), "x must have an even size along dim -1, got 3"),
    (lambda: fa.glu(X, 2), r"dim must be from -2 to 1 for x of shape \(2, 3\), got 2"),
    (lambda: fa.glu(X[0, 0]), "x must have a dimension to split in half, got a 0-d tensor"),
    (lambda: fa.Gating(gate_clamp=(1, 0)), r"gate_clamp must have low <= high.* got \(1, 0\)"),
    (lambda: fa.Gating(up_clamp=(math.nan, None)), "up_clamp must have low <= high.* got .nan"),
    (lambda: fa.Gating(up_clamp=(math.inf, None)), "up_clamp must have .* finite or None"),
    (lambda: fa.Gating(up_clamp=(1, 2, 3)), "up_clamp must be a pair"),
    (lambda: fa.Gating(up_offset=math.inf), "up_offset must be finite, got inf"),
    (lambda: fa.Gating(scale=10**400), "scale must be within float64's ±1.8e.308, got a larger"),
    (lambda: fa.Gating(up_clamp=(None, 10**400)), r"up_clamp\[1\] must be within float64's"),
    (lambda: fa.derivative(X, "silu", 1100), "order must be at most 1000 for silu, got 1100"),
    (lambda: fa.activate(X, "softplus", beta=0), "beta must be non-zero, .* 1e30, got 0"),
    (lambda: fa.Gating("quick_gelu", alpha=math.inf), "alpha must be finite, got inf"),
    (lambda: fa.Gating("fatrelu", threshold=1e39), "threshold must have a magnitude of at most"),
    (lambda: fa.Gating(up_softcap=-1), "up_softcap must be positive, .* got -1"),
    (lambda: fa.Gating(activation_clamp=(1, 0)), "activation_clamp must have low <= high"),
    (lambda: fa.gated(X, X, row_scale=X[0]), r"row_scale must have .*, \(2,\), got \(3,\)"),
    (lambda: fa.gated(X, X, row_scale=X[:, :1]), r"row_scale must have .* got \(2, 1\)"),
    (lambda: fa.gated(X, X, row_scale=X[:, 0].to("meta")), "row_scale must be on gate's device"),
    (lambda: fa.gated(X[0, 0], X[0, 0], row_scale=X[0, 0]), "a row to scale, got 0-d"),
    (lambda: fa.gated_packed(X.T, block=2), 'block must be 1 unless layout is "interleaved"'),
    (lambda: fa.gated_packed(X.T, layout="interleaved", block=0), "block must be 1 or more, got 0"),
    (lambda: fa.te.SwiGLU(glu_interleave_size=2)(X.T), "whole runs of 2 gates and 2 ups.* got 2"),
    (lambda: fa.te.GLU(glu_interleave_size=0), "glu_interleave_size must be 1 or more, got 0"),
    (lambda: fa.te.SiTUGLU(beta2=0), "beta2 must be positive, .* got 0"),
    (lambda: fa.SiLUMul.apply(X, X, X), r"gate_multiplier must have one element, got shape \(2, 3"),
    (lambda: fa.te.ClampedSwiGLU(-1), "clamp_value must be positive, got -1"),
]


@pytest.mark.parametrize(
    "error, call, message",
    [(TypeError, *case) for case in BAD_TYPES] + [(ValueError, *case) for case in BAD_VALUES],
)
def test_bad_input(backend, error, call, message):
    with pytest.raises(error, match=message):
        call()
