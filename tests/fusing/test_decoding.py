"""A fused MLP without gradients, which must notice all that it does in training."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from models import assert_same, build, our_calls
from support import (
    DEVICE,
    HAS_JIT,
    assert_identical,
    fa,
    falls_back,
    forget_plans,
    private,
    randn,
    stops_fusing,
)

Operation = private("_runtime.operation").Operation
pytestmark = stops_fusing
both_kinds = pytest.mark.parametrize("kind", ["llama", "phi3"])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def warmed_up(kind="llama", **settings):
    mlp = build(kind, **settings).model.layers[0].mlp
    fa.fuse(mlp)
    for _ in range(2):
        mlp(randn(3, 16))
    return mlp


def original(mlp, x):
    return type(mlp).forward(mlp, x)


@pytest.mark.parametrize("kind", ["llama", "gemma", "phi3"])
def test_it_is_prepared_once_and_gives_the_results_of_training(backend, kind):
    mlp = warmed_up(kind, mlp_bias=True)
    for x in randn(3, 16), randn(16, 3).T, randn(16), randn(2, 1, 16), randn(0, 16):
        for autocast in False, True:
            with torch.autocast(DEVICE, torch.float16, enabled=autocast):
                with torch.enable_grad():
                    expected, before = mlp(x).detach(), x.clone()
                assert_identical([mlp(x), x], [expected, before])
                with mock.patch.object(Operation, "route", side_effect=AssertionError):
                    assert_identical(mlp(x), expected)


def test_it_follows_the_forced_backend():
    forget_plans()
    mlp, x = warmed_up(), randn(3, 16)
    with fa.use_backend("torch"):
        assert_identical(mlp(x), original(mlp, x))
    with (
        fa.use_backend("triton"),
        mock.patch.object(
            private("_runtime.backends"), "triton_obstacle", return_value="it is asked"
        ),
        pytest.raises(RuntimeError, match="it is asked"),
    ):
        mlp(randn(41, 16))


def doubled(module, inputs, out=None):
    return 2 * (inputs[0] if out is None else out)


def with_plain_weight(linear):
    weight = 2 * linear.weight
    del linear.weight
    linear.weight = weight


def negated(module):
    module.forward = lambda x: -type(module).forward(module, x)


OF_A_CHILD = {
    "hook": lambda child: child.register_forward_hook(doubled),
    "pre-hook": lambda child: child.register_forward_pre_hook(doubled),
    "forward": negated,
    "class's forward": lambda child: mock.patch.object(type(child), "forward", doubled_input),
}
OF_A_LINEAR = {
    "plain weight": with_plain_weight,
    "new bias": lambda linear: setattr(linear, "bias", nn.Parameter(randn(len(linear.weight)))),
    "parametrised": nn.utils.parametrizations.orthogonal,
}


def doubled_input(self, x):
    return F.linear(2 * x, self.weight) if isinstance(self, nn.Linear) else 2 * x


def assert_noticed(mlp, change):
    x = randn(3, 16)
    before, made = mlp(x), change()
    with made if hasattr(made, "__enter__") else contextlib.nullcontext():
        after = [mlp(x), mlp(x)]
        assert_same(after, [original(mlp, x)] * 2)
    assert not torch.allclose(after[0], before)


@both_kinds
@pytest.mark.parametrize("change", OF_A_CHILD | OF_A_LINEAR)
def test_a_change_to_any_child_is_noticed(kind, change):
    for name, child in warmed_up(kind).named_children():
        if change in OF_A_CHILD or isinstance(child, nn.Linear):
            mlp = warmed_up(kind)
            make, child = (OF_A_CHILD | OF_A_LINEAR)[change], getattr(mlp, name)
            assert_noticed(mlp, lambda make=make, child=child: make(child))


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: setattr(mlp, "act_fn", nn.Tanh()),
        lambda mlp: setattr(mlp.act_fn, "act", torch.tanh),
        lambda mlp: vars(mlp).update(act_fn=torch.tanh),
        lambda mlp: nn.modules.module.register_module_forward_hook(children_doubled),
        lambda mlp: nn.modules.module.register_module_forward_pre_hook(children_doubled),
        lambda mlp: mock.patch.object(F, "linear", lambda x, weight, bias: -x @ weight.T),
    ],
)
def test_other_changes_are_noticed(change):
    mlp = warmed_up("gemma")
    assert_noticed(mlp, lambda: change(mlp))


def children_doubled(module, *arguments):
    return None if module._modules else doubled(module, *arguments)


def test_more_configurations_of_a_class_than_are_remembered():
    mlps, x = [], randn(3, 16)
    for name in (
        "silu",
        "gelu",
        "relu",
        "tanh",
        "sigmoid",
        "relu2",
        "quick_gelu",
        "gelu_new",
        "swish",
    ):
        mlps.append(warmed_up(hidden_act=name))
    for mlp in mlps * 2:
        with our_calls() as specs:
            assert_same([mlp(x)], [original(mlp, x)])
        assert len(specs) == 1


class FunctionWatcher(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return watched(self, function(*args, **(kwargs or {})), "linear" in str(function))


class DispatchWatcher(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return watched(self, function(*args, **(kwargs or {})), "mm" in str(function))


def watched(watcher, result, wanted):
    if wanted:
        watcher.seen.append((result, result.clone()))
    return result


@pytest.mark.parametrize("mode", [FunctionWatcher, DispatchWatcher])
def test_a_gate_that_something_else_has_seen_is_not_overwritten(backend, mode):
    mlp, watcher = warmed_up(), mode()
    watcher.seen = []
    with watcher:
        mlp(randn(3, 16))
    assert len(watcher.seen) == 3
    assert_identical(*zip(*watcher.seen))


@falls_back
@pytest.mark.filterwarnings("ignore:.*(torch.jit|nested tensors)")
@both_kinds
def test_transforms_tracers_and_unusual_inputs(kind):
    mlp, (x, other) = warmed_up(kind), randn(2, 3, 16)

    def results(function):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, other))).tangent
        return [tangent, torch.vmap(function)(x), function(x.to_sparse())]

    assert_same(results(mlp), results(lambda x: original(mlp, x)))
    if HAS_JIT:
        assert_same([torch.jit.trace(mlp, x)(other)], [original(mlp, other)])
    if kind == "llama":  # torch cannot activate half of a nested tensor.
        nested = torch.nested.as_nested_tensor([x, other[:1]])
        assert_same(mlp(nested).unbind(), original(mlp, nested).unbind())


@pytest.mark.filterwarnings("ignore:Complex modules")
def test_a_complex_mlp_runs_its_own_code():
    mlp, x = warmed_up(hidden_act="tanh").to(torch.complex64), randn(3, 16, dtype=torch.complex64)
    assert_identical(mlp(x), original(mlp, x))
