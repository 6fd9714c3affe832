"""A fused module decides once for each state. Then a step is a few calls, and its launches."""

import collections
import contextlib
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from adapted import in_4_bits
from kinds import KINDS, built, call, experts_of, sources_of, with_lora
from models import build
from reference import relative_error
from support import (
    DEVICE,
    ON_GPU,
    exhaustive,
    fa,
    forget_plans,
    in_fresh_process,
    needs_triton,
    private,
    randn,
)
from twins import MLP, example, twins

PACKAGE = str(Path(fa.__file__).parent)
# These are torch's operations that launch a kernel. Its views and allocations do not.
LAUNCHING = {"mm", "addmm", "addmm_", "copy_", "cat", "mul", "add", "add_", "sum", "native_dropout"}

# For a warm training step: the most Python calls into the package, and the launches.
BUDGETS = {"plain": (22, 9), "LoRA": (30, 24), "LoRA with dropout": (38, 29), "experts": (52, 12)}
BUDGETS |= {"a LoRA layer": (23, 8), "QLoRA": (56, 29), "a QLoRA layer": (32, 9)}
BUDGETS |= {"LoRA on experts": (123, 21)}


def module_and_inputs(kind):
    if "experts" in kind:
        module = built("mixtral grouped_mm LoRA") if "LoRA" in kind else experts_of()
        routing = randn(6, 3).topk(2).indices.cpu(), torch.randn(6, 2).bfloat16().requires_grad_()
        return module.bfloat16(), [torch.randn(6, 16).bfloat16().requires_grad_(), *routing]
    module = build("llama").model.layers[0].mlp.bfloat16()
    module = nn.Sequential(nn.Linear(16, 16, False)).bfloat16() if "layer" in kind else module
    if "QLoRA" in kind:
        in_4_bits(module, torch.bfloat16)
    if "LoRA" in kind:
        options = {"targets": ["0"]} if "layer" in kind else {}
        with_lora(module, r=16, lora_dropout=0.1 * ("dropout" in kind), **options).train()
        for parameter in sources_of(module, []):
            parameter.data = parameter.data.float()
    return module, [torch.randn(2, 3, 16).bfloat16().requires_grad_()]


def launching_operations(profile):
    """One that is a part of another, such as the copy within `addmm`, is not counted again."""

    def launches(event):
        return event is not None and event.name.removeprefix("aten::") in LAUNCHING

    def is_part(event):
        return event.cpu_parent is not None and (
            launches(event.cpu_parent) or is_part(event.cpu_parent)
        )

    return [event.name for event in profile.events() if launches(event) and not is_part(event)]


@needs_triton
@in_fresh_process(
    TRITON_INTERPRET=None, FUSED_ACTIVATIONS_BACKEND="triton", CUDA_VISIBLE_DEVICES=""
)
def test_the_calls_and_launches_of_a_warm_step():
    """The kernels are compiled for an A100 and launched as on one, but do not run."""
    from stand_in_gpu import StandInGPU

    gpu, counts = StandInGPU("sm_80"), {}
    private("_fusing.peers.linears").FEW_TOKENS = 1
    for kind in BUDGETS:
        (module, inputs), calls = module_and_inputs(kind), []
        fa.fuse(module)
        sources, grad = sources_of(module, inputs), torch.ones_like(inputs[0])

        def step(module=module, inputs=inputs, sources=sources, grad=grad, kind=kind):
            with torch.autocast("cpu", torch.bfloat16, enabled="LoRA" in kind):
                out = module(*inputs)
            torch.autograd.grad(out, sources, grad)

        def note(frame, event, _, calls=calls):
            if event == "call" and frame.f_code.co_filename.startswith((PACKAGE, "<fused-act")):
                calls.append(frame.f_code.co_name)

        for _ in range(3):
            step()
        gpu.launches.clear()
        with torch.profiler.profile() as profile:
            sys.setprofile(note)
            step()
            sys.setprofile(None)
        counts[kind] = len(calls), len(gpu.launches) + len(launching_operations(profile))
    assert all(n <= BUDGETS[k][0] and m == BUDGETS[k][1] for k, (n, m) in counts.items()), counts


def cache_sizes():
    plans = [operation.plans for operation in private("_runtime.operation").OPERATIONS.values()]
    return [len(cache.entries) for cache in (private("_runtime.binding").BINDINGS, *plans)]


@contextlib.contextmanager
def nothing_is_decided():
    sizes, operation = cache_sizes(), private("_runtime.operation").Operation
    with (
        mock.patch.object(operation, "plan", side_effect=AssertionError),
        mock.patch.object(operation, "derive", side_effect=AssertionError),
        mock.patch.object(private("_fusing.bind.runner"), "recognise", side_effect=AssertionError),
        mock.patch.object(
            private("_fusing.peers.lora"), "_adapters_of", side_effect=AssertionError
        ),
    ):
        yield
    assert cache_sizes() == sizes


def results(module, tokens, function=call):
    torch.manual_seed(tokens)
    shape = (1, tokens, 16) if isinstance(module, MLP) else (tokens, 16)
    inputs = [randn(*shape).requires_grad_(), randn(tokens, 3).topk(2).indices, randn(tokens, 2)]
    out = function(module, *inputs)
    grads = torch.autograd.grad(out.sin().sum(), sources_of(module, inputs), materialize_grads=True)
    with torch.no_grad():
        return [out, *grads, function(module, *inputs)]


def checkpointed(module, *inputs):
    return checkpoint(call, module, *inputs, use_reentrant=False)


@pytest.mark.parametrize(
    "keep, function",
    [
        ("projections", call),
        ("projections", checkpointed),
        exhaustive("fp8", call),
        exhaustive("input", call),
    ],
)
@pytest.mark.parametrize("kind", [exhaustive(k) if "mixtral" in k else k for k in KINDS])
def test_a_new_number_of_tokens_decides_nothing_and_gives_its_own_results(
    backend, kind, keep, function
):
    forget_plans()
    module = built(kind)
    if hasattr(module, "limit"):
        module.limit = 1e3  # Rounding to fp8 could put a value on the other side of a clamp.
    fused, plain = twins(module, keep=keep)
    for tokens in 3, 3:
        results(fused, tokens, function)
    for tokens in (1, 2, 7, *[40, 300, 4104] * ON_GPU):
        if tokens > 4096 and keep == "input":
            break  # The steps for several tiles are new, and so are their masks.
        with nothing_is_decided():
            actual = results(fused, tokens, function)
        errors = [
            relative_error(*pair) for pair in zip(actual, results(plain, tokens)) if pair[1].any()
        ]
        assert max(errors) < (0.2 if keep == "fp8" else 1e-4)


@needs_triton
@pytest.mark.parametrize("kind", ["gated", "LoRA with dropout", "gpt-oss eager"])
def test_the_16_bit_kernels_serve_every_number_of_tokens_from_one_state(kind):
    forget_plans()
    fused, plain = twins(built(kind).half())
    for tokens in (5, 1, 17, 70, 2, *[130, 1025, 33, 5000, 64] * ON_GPU):
        torch.manual_seed(0)
        inputs = [
            randn(tokens, 16).half() / 4,
            randn(tokens, 3).topk(2).indices,
            randn(tokens, 2).half(),
        ]
        pair = []
        for module in fused, plain:
            torch.manual_seed(1)
            with fa.use_backend("triton"):
                out = call(module, x := inputs[0].clone().requires_grad_(), *inputs[1:])
            grad = inputs[0].flip(-1) / 8
            pair.append(
                [
                    out,
                    *torch.autograd.grad(
                        out, sources_of(module, [x]), grad, materialize_grads=True
                    ),
                ]
            )
        assert max(relative_error(a, b) for a, b in zip(*pair) if b.any()) < 2**-6


def test_a_decision_to_run_the_modules_own_steps_is_remembered():
    fused, x = twins(MLP(nn.Tanh()).to(torch.complex64))[0], example().to(torch.complex64)
    fused(x[:1])
    routes = private("_fusing.bind.routes")
    with mock.patch.object(routes.Call, "serves", side_effect=AssertionError), nothing_is_decided():
        fused(x)


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


CHANGES = {
    "another width": lambda x: x[:, 1:].clone(),
    "strides": lambda x: x.t().contiguous().t(),
    "alignment": misaligned,
    "a lazy sign": torch._neg_view,
    "the dtype": torch.Tensor.float,
    "the device": lambda x: x.to("meta"),
    "training": lambda x: x.clone().requires_grad_(),
    "a subclass": lambda x: x.as_subclass(type("Other", (torch.Tensor,), {})),
    "a nested tensor": lambda x: torch.nested.as_nested_tensor(list(x)),
    "a sparse tensor": torch.Tensor.to_sparse,
    "no tensor": torch.Tensor.tolist,
}


@pytest.fixture
def bound():
    """Two tensors with tokens and a weight, and a test of whether tensors get their route."""
    binder = private("_runtime.binding").Binder(lambda *arguments: object())
    tensors = [randn(4, 8).half(), randn(4, 2).half(), randn(6, 8).half()]
    route = binder.route("a request", tuple(tensors), 2)

    def is_same(*tensors):
        assert binder.route("a request", tuple(examples), 2) is route
        return binder.route("a request", tensors, 2) is route

    examples = [x.clone() for x in tensors]
    return tensors, is_same


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("change", CHANGES)
def test_a_route_is_not_taken_for_other_tensors(bound, change):
    tensors, is_same = bound
    for i, x in enumerate(tensors):
        assert not is_same(*tensors[:i], CHANGES[change](x), *tensors[i + 1 :])


def test_a_route_is_taken_for_any_tokens_on_which_the_tensors_agree(bound):
    (x, index, weight), is_same = bound
    assert is_same(x[:3], index[:3], weight) and is_same(x[:1], index[:1], weight)
    assert not is_same(x[:3], index, weight) and not is_same(x[:0], index[:0], weight)
    assert not is_same(x, index, weight[:4])


def test_a_route_is_not_taken_in_another_state(bound):
    tensors, is_same = bound
    binder = private("_runtime.binding").Binder(lambda *arguments: object())
    routes = collections.Counter([binder.route(None, tuple(tensors), 2)])
    states = [torch.autocast(DEVICE, dtype) for dtype in (torch.float16, torch.bfloat16)]
    states += [fa.use_backend("torch"), forward_ad.dual_level(), FlopCounterMode(display=False)]
    states += [torch.no_grad(), mock.patch.object(F, "linear", torch.matmul.__call__)]
    states += create_selective_checkpoint_contexts([])
    for state in states:
        with state:
            routes[binder.route(None, tuple(tensors), 2)] += 1
        routes[binder.route(None, tuple(tensors), 2)] += 1
    assert sorted(routes.values()) == [1] * len(states) + [1 + len(states)]
    tensors[2].untyped_storage().resize_(0)  # FSDP frees a parameter so.
    assert not is_same(*tensors)


def test_one_tensor_in_two_places_is_not_replayed_as_one(backend):
    forget_plans()
    x, gate, up, down = randn(3, 8), randn(8, 8), randn(8, 8), randn(8, 8)
    for weights in (gate, gate, gate), (gate, up, down), (up, up, down):
        expected = F.linear(F.silu(x @ weights[0].T) * (x @ weights[1].T), weights[2])
        torch.testing.assert_close(fa.gated_mlp(x, *weights), expected, rtol=1e-4, atol=1e-4)
