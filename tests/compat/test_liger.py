"""`compat.liger`, against Liger's own. Triton's interpreter cannot run its gated kernels."""

import importlib
import inspect

import pytest
import torch

from oracles import PLAIN
from support import ON_GPU, assert_identical, fa, public_names, randn, tensor, value_and_grads

pytest.importorskip("liger_kernel")

ours = fa.compat.liger
PLACES = {
    "geglu_forward": "ops.geglu",
    "geglu_backward": "ops.geglu",
    "swiglu_forward": "ops.swiglu",
    "swiglu_backward": "ops.swiglu",
    "liger_geglu": "transformers.functional",
    "liger_swiglu": "transformers.functional",
    "LigerFusedGateUpSiLUMulFunction": "ops.swiglu",
    "LigerReLUSquaredFunction": "ops.relu_squared",
}


def ligers(name):
    return getattr(importlib.import_module(f"liger_kernel.{PLACES[name]}"), name)


def plain_swiglu(x):
    gate, up = x.chunk(2, -1)
    return PLAIN["silu"](gate) * up


def test_the_names_and_their_arguments():
    def arguments(function):
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
        return [(name, parameter.default) for name, parameter in parameters.items()]

    assert public_names(ours) == set(ours.__all__) == set(PLACES)
    for name in PLACES:
        assert arguments(getattr(ours, name)) == arguments(ligers(name))


@pytest.mark.parametrize("kind, extra", [("swiglu", ()), ("swiglu", (0.7,)), ("geglu", ())])
def test_the_passes(backend, kind, extra):
    a, b, dc = inputs = randn(3, 2, 3, 40)
    copy = inputs.clone()
    *rows, c = getattr(ours, f"{kind}_forward")(a, b, *extra)
    grads = getattr(ours, f"{kind}_backward")(*rows, dc, *extra)
    assert_identical(inputs, copy)
    assert_identical(rows, [a.view(6, 40), b.view(6, 40)])
    function = fa.SiLUMul.apply if kind == "swiglu" else fa.GELUMul.apply
    assert_identical([c, *grads], value_and_grads(lambda *xs: function(*xs, *extra), [a, b], dc))
    assert_identical(getattr(ours, f"liger_{kind}")(a, b), function(a, b))
    if ON_GPU:
        theirs = ligers(f"{kind}_forward")(a.clone(), b.clone(), *extra)
        torch.testing.assert_close((*rows, c), theirs)
        torch.testing.assert_close(grads, ligers(f"{kind}_backward")(*theirs[:2], dc, *extra))


@pytest.mark.parametrize(
    "name, extra, plain",
    [("LigerFusedGateUpSiLUMulFunction", (flag,), plain_swiglu) for flag in (False, True)]
    + [("LigerReLUSquaredFunction", (), PLAIN["squared_relu"])],
)
def test_the_functions(backend, name, extra, plain):
    x = randn(2, 3, 40)
    copy = x.clone()
    actual = value_and_grads(lambda x: getattr(ours, name).apply(x, *extra), [x])
    assert_identical(x, copy)
    torch.testing.assert_close(actual, value_and_grads(plain, [x]))
    if ON_GPU:
        rows = copy.flatten(0, 1)  # Liger's backward of a packed tensor takes only matrices.
        expected = value_and_grads(lambda x: ligers(name).apply(x, *extra), [rows])
        torch.testing.assert_close([y.flatten(0, 1) for y in actual], expected)


def test_a_multiplier_may_be_a_tensor(backend):
    a, b, dc = randn(3, 2, 8)
    for function, inputs in (ours.swiglu_forward, (a, b)), (ours.swiglu_backward, (a, b, dc)):
        assert_identical(function(*inputs, tensor([0.5])), function(*inputs, 0.5))


def test_bad_input():
    a = randn(6, 8)
    with pytest.raises(ValueError, match=r"a and b must have one shape.* \(6, 8\) and \(8,\)"):
        ours.swiglu_forward(a, a[0])
    with pytest.raises(ValueError, match=r"must have the rows of dc, whose shape is \(8, 6\)"):
        ours.geglu_backward(a, a, a.T)
    with pytest.raises(TypeError, match="dc must be a torch.Tensor, got NoneType"):
        ours.swiglu_backward(a, a, None)
