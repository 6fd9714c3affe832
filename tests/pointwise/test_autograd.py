"""What backward keeps, skips and allocates; tracers."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from oracles import PLAIN
from reference import ENTRY_POINTS, every_entry_point
from support import (
    ACTIVATIONS,
    TensorsMade,
    allocations,
    assert_identical,
    by_name,
    fa,
    falls_back,
    in_fresh_process,
    leaves,
    needs_jit,
    needs_triton,
    randn,
    tensor,
    triton_only,
    value_and_grads,
)


@every_entry_point
def test_no_intermediate_is_kept(backend, entry):
    function, _, arity = ENTRY_POINTS[entry]
    inputs = leaves(arity, 4)
    out = function(*inputs)
    assert [x.data_ptr() for x in out.grad_fn.saved_tensors] == [x.data_ptr() for x in inputs]


@in_fresh_process(TRITON_INTERPRET=None)
def test_where_only_torch_can_run_sigmoid_and_tanh_keep_their_output_as_in_torch():
    for name in "sigmoid", "tanh":
        out = fa.activate(torch.ones(4, requires_grad=True), name)
        assert out.grad_fn._saved_result.data_ptr() == out.data_ptr()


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
    assert made.operations == allocations(1 + len(wanted))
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


@needs_triton
@pytest.mark.parametrize("first, then", [("triton", "torch"), ("torch", "triton")])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_checkpointing_may_recompute_on_another_backend(name, first, then):
    (x,) = leaves(1, 9)
    with fa.use_backend(first):
        out = checkpoint(by_name(name), x, use_reentrant=False)
    with fa.use_backend(then):
        out.sum().backward()
    torch.testing.assert_close(x.grad, value_and_grads(PLAIN[name], [x])[1])


@falls_back
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize("tracer", [pytest.param("jit", marks=needs_jit), "make_fx"])
def test_a_trace_holds_the_computation(tracer):
    function, example = lambda a, b: fa.silu_mul(a, b), (randn(4), randn(4))
    traced = torch.jit.trace(function, example) if tracer == "jit" else make_fx(function)(*example)
    a, b = randn(2, 4)
    torch.testing.assert_close(traced(a, b), F.silu(a) * b)


@pytest.mark.parametrize("name", ["silu", "gelu", "tanh"])
def test_saved_tensors_may_be_written_where_torch_allows_it(backend, name):
    def function(gate, up):
        gate, up = gate * 1, up * 1
        packed = torch.cat([gate, up], -1)
        out = fa.gated(gate, up, name) + fa.gated_packed(packed, name) + fa.activate(gate, name)
        if is_written:
            fa.compat.hub_activation.silu(gate.detach(), up.detach())
        return out

    inputs, is_written = leaves(2, 3, 4), False
    expected, is_written = value_and_grads(function, inputs), True
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        torch.testing.assert_close(value_and_grads(function, inputs), expected)
