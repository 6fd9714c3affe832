"""What backward keeps, skips and allocates; higher derivatives; tracers and transforms."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from reference import ENTRY_POINTS
from support import (
    ON_GPU,
    TensorsMade,
    assert_identical,
    fa,
    falls_back,
    randn,
    tensor,
    triton_only,
    value_and_grads,
)

every_entry_point = pytest.mark.parametrize("entry", ENTRY_POINTS)


def leaves(count, *shape):
    return [randn(*shape, dtype=torch.float64).requires_grad_() for _ in range(count)]


@every_entry_point
def test_no_intermediate_is_kept(backend, entry):
    function, _, arity = ENTRY_POINTS[entry]
    inputs = leaves(arity, 4)
    out = function(*inputs)
    if backend == "torch" and entry in ("sigmoid", "Activation"):  # torch's own node, for these.
        assert out.grad_fn._saved_result.data_ptr() == out.data_ptr()
    else:
        assert [x.data_ptr() for x in out.grad_fn.saved_tensors] == [x.data_ptr() for x in inputs]


@every_entry_point
def test_no_graph_unless_one_is_needed(backend, entry):
    function, _, arity = ENTRY_POINTS[entry]
    inputs = leaves(arity, 4)
    expected = function(*inputs).detach()
    results = [function(*(x.detach() for x in inputs))]
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            results.append(function(*inputs))
    assert not any(x.requires_grad for x in results)
    assert_identical(results, [expected] * 3)


@triton_only
@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1)], ids=str)
def test_only_the_output_and_the_needed_gradients_are_allocated(backend, wanted):
    inputs = [half.detach() for half in randn(6, 64).chunk(2, -1)]
    grad = randn().expand(6, 32)
    expected = value_and_grads(fa.silu_mul, inputs, grad)[1:]
    sources = [inputs[i].requires_grad_() for i in wanted]
    with TensorsMade() as made:
        grads = torch.autograd.grad(fa.silu_mul(*inputs), sources, grad)
    # On a GPU the outputs are allocated beneath the dispatcher; test_gpu.py counts them there.
    outputs = [] if ON_GPU else [torch.ops.aten.empty_strided.default] * (1 + len(wanted))
    assert made.operations == outputs
    assert_identical(grads, [expected[i] for i in wanted])


@pytest.mark.parametrize("wanted", [0, 1])
def test_one_frozen_input(backend, wanted):
    inputs = [randn(7), randn(7)]
    expected = value_and_grads(fa.GELUMul.apply, inputs)[1 + wanted]
    inputs[wanted].requires_grad_()
    fa.GELUMul.apply(*inputs).sum().backward()
    torch.testing.assert_close(inputs[wanted].grad, expected)
    assert inputs[1 - wanted].grad is None


def test_backward_twice_through_one_tensor_used_twice(backend):
    x = tensor(0.0).requires_grad_()
    e = x.exp()
    out = fa.silu_mul(e, e)
    for total in 1.6587291, 3.3174582:
        out.backward(retain_graph=True)
        assert x.grad.item() == pytest.approx(total)
    assert e.item() == 1


def test_the_output_may_be_overwritten_but_an_input_may_not(backend):
    (x,) = leaves(1, 4)
    torch.testing.assert_close(
        value_and_grads(lambda x: fa.silu(x).mul_(2), [x]),
        value_and_grads(lambda x: F.silu(x) * 2, [x]),
    )
    hidden = x.clone()
    out = fa.silu(hidden)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    inputs = leaves(2, 9)
    checkpoint(fa.silu_mul, *inputs, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close([x.grad for x in inputs], value_and_grads(fa.silu_mul, inputs)[1:])


@every_entry_point
def test_second_and_batched_derivatives(backend, entry):
    function, _, arity = ENTRY_POINTS[entry]
    inputs = leaves(arity, 2)
    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_batched_grad=True)


@pytest.mark.parametrize(
    "arrange",
    [lambda x: (x, x), lambda x: (x, x.sin()), lambda x: (x[0], x), lambda x: (x, x[:, :1])]
    + [lambda x: (x, torch.ones_like(x)), lambda x: (torch.ones_like(x), x)],
    ids=["same", "derived", "broadcast gate", "broadcast up", "frozen up", "frozen gate"],
)
def test_second_derivatives_of_related_inputs(backend, arrange):
    assert torch.autograd.gradgradcheck(lambda x: fa.silu_mul(*arrange(x)), leaves(1, 2, 2))


@pytest.mark.parametrize("function", [fa.silu, fa.FusedSiLU.apply], ids=["function", "class"])
def test_five_derivatives_deep(backend, function):
    x = tensor(1.0, torch.float64).requires_grad_()
    y = function(x)
    for expected in 0.92767051, 0.30236612, -0.30789882, -0.01779546, 0.56649233:
        (y,) = torch.autograd.grad(y, x, create_graph=True)
        assert y.item() == pytest.approx(expected, abs=1e-8)


def test_create_graph_does_not_change_the_first_derivative(backend):
    x = (10 * randn(500)).requires_grad_()
    grads = [torch.autograd.grad(fa.gelu_mul(x, x).sum(), x, create_graph=c) for c in (False, True)]
    assert_identical(*grads)


def test_a_vectorized_jacobian_is_differentiable(backend):
    def through_jacobian(activation):
        jacobian = torch.autograd.functional.jacobian
        return lambda x: jacobian(activation, x, create_graph=True, vectorize=True)

    x = leaves(1, 3)
    torch.testing.assert_close(
        value_and_grads(through_jacobian(fa.silu), x), value_and_grads(through_jacobian(F.silu), x)
    )


def test_a_tangent_on_the_incoming_gradient_is_not_lost(backend):
    x, grad, tangent = leaves(3, 4)
    out = fa.sigmoid(x)
    with forward_ad.dual_level():
        (dual,) = torch.autograd.grad(out, x, forward_ad.make_dual(grad, tangent))
        actual = forward_ad.unpack_dual(dual).tangent
    torch.testing.assert_close(actual, value_and_grads(torch.sigmoid, [x], tangent)[1])


@falls_back
@every_entry_point
def test_forward_mode(entry):
    function, _, arity = ENTRY_POINTS[entry]
    assert torch.autograd.gradcheck(function, leaves(arity, 2), check_forward_ad=True)


@falls_back
@pytest.mark.parametrize("function", [fa.silu, fa.FusedSiLU.apply], ids=["function", "class"])
def test_torch_func(function):
    def total(x):
        return function(x).sum()

    x = tensor([0, 1], torch.float64)
    expected = tensor([0.5, 0.30236612], torch.float64).diag()
    torch.testing.assert_close(torch.func.hessian(total)(x), expected)
    torch.testing.assert_close(torch.func.jacfwd(torch.func.jacfwd(total))(x), expected)
    torch.testing.assert_close(torch.vmap(function)(x), F.silu(x))


@falls_back
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "trace", [torch.jit.trace, lambda f, example: make_fx(f)(*example)], ids=["jit", "make_fx"]
)
def test_a_trace_holds_the_computation(trace):
    traced = trace(lambda a, b: fa.silu_mul(a, b), (randn(4), randn(4)))
    a, b = randn(2, 4)
    torch.testing.assert_close(traced(a, b), F.silu(a) * b)


@every_entry_point
def test_torch_compile_traces_one_graph_for_every_batch_size(entry):
    function, plain, arity = ENTRY_POINTS[entry]
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *xs: function(*xs), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows, stance in (5, "default"), (7, "fail_on_recompile"):
        inputs = [randn(rows, 4) for _ in range(arity)]
        with torch.compiler.set_stance(stance):
            actual = value_and_grads(compiled, inputs)
        torch.testing.assert_close(actual, value_and_grads(plain, inputs))
