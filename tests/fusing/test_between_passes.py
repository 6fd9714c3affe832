"""Whatever may happen between a forward and its backward unfused may happen fused."""

import copy
import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import allow_mutation_on_saved_tensors, saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import CheckpointError, checkpoint, create_selective_checkpoint_contexts

from kinds import IMPLEMENTATIONS, KINDS, built, call, lora_layers, sources_of, with_lora
from support import DEVICE, assert_identical, fa, randn
from twins import MLP, example, step, twins, with_forward

every_kind = pytest.mark.parametrize("kind", KINDS)


def gradients(module, between=None, autocast=False):
    """`between` gets the module and its inputs."""
    torch.manual_seed(1)
    inputs = [
        randn(6, 16).requires_grad_(),
        randn(6, 3).topk(2).indices,
        randn(6, 2).requires_grad_(),
    ]
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        out = call(module, *inputs)
    if between:
        with torch.no_grad():
            between(module, inputs)
    sources = sources_of(module, inputs)
    return torch.autograd.grad(out.float().sin().sum(), sources, allow_unused=True)


def assert_no_effect(modules, between, **options):
    """First on the unfused twin, which shows that the test asks for no more than torch gives."""
    for module in modules[::-1]:
        expected = gradients(module, **options)
        assert_identical(gradients(module, between, **options), expected)


def doubled_through_data(module, inputs):
    for parameter in module.parameters():
        parameter.data.mul_(2)


def stepped(module, inputs):
    for parameter in module.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(module.parameters(), 0.5).step()


def replaced(module, inputs):
    vector_to_parameters(2 * parameters_to_vector(module.parameters()), module.parameters())


def inputs_written(module, inputs):
    for x in inputs:
        x.zero_()


@pytest.mark.parametrize("keep", ["projections", "fp8", "input"])
@pytest.mark.parametrize("change", [doubled_through_data, stepped])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "grouped" not in kind])
def test_under_autocast_the_weights_may_be_written(kind, change, keep):
    assert_no_effect(twins(built(kind), keep=keep), change, autocast=True)


@pytest.mark.parametrize("keep", ["projections", "fp8", "input"])
@every_kind
def test_the_weights_data_may_be_replaced(kind, keep):
    assert_no_effect(twins(built(kind), keep=keep), replaced)


def test_the_functions_keep_the_weights_of_their_forward_too(backend):
    weights = nn.ParameterList(
        [randn(8, 4), randn(8, 4), randn(4, 8), randn(3, 16, 4), randn(3, 4, 8)]
    )
    x, index = randn(5, 4).requires_grad_(), randn(5, 3).topk(2).indices

    def grads(change):
        out = fa.gated_mlp(x, *weights[:3]) + fa.gated_experts(x, index, x[:, :2], *weights[3:])
        out = out + fa.gated_linear(x.repeat(1, 2), x.repeat(1, 2), weights[2])
        change(weights, [])
        return torch.autograd.grad(out.sum(), [x, *weights])

    assert_identical(grads(lambda *_: None), grads(replaced))


def test_a_weight_of_zero_3s_is_saved_itself_so_that_its_memory_can_be_freed():
    mlp = twins(MLP())[0]
    mlp.down_proj.weight.ds_id = 0
    out = mlp(example())
    assert out.grad_fn.saved_tensors[-2] is mlp.down_proj.weight


@pytest.mark.parametrize("keep", ["projections", "input"])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("model", ["mixtral", "gpt-oss"])
def test_the_inputs_and_biases_of_experts_may_be_written(model, implementation, keep):
    def written(module, inputs):
        inputs_written(module, inputs if implementation == "eager" else inputs[:1])
        inputs_written(module, [p for name, p in module.named_parameters() if "bias" in name])

    assert_no_effect(twins(built(f"{model} {implementation}"), keep=keep), written)


@pytest.mark.parametrize("frozen", [[], ["gate_up_proj"], ["gate_up_proj", "down_proj"]], ids=str)
def test_experts_that_gather_their_weights_may_take_a_step(frozen):
    module = built("mixtral batched_mm")
    for name in frozen:
        getattr(module, name).requires_grad_(False)
    assert_no_effect(twins(module), stepped)


@pytest.mark.parametrize("trained", ["gate_up_proj", "down_proj"])
def test_a_weight_that_no_gradient_needs_may_be_written(trained):
    for module in twins(built("mixtral eager"))[::-1]:
        weight = getattr(module.requires_grad_(False), trained).requires_grad_()
        inputs = randn(6, 16), randn(6, 3).topk(2).indices, randn(6, 2)
        expected, out = torch.autograd.grad(module(*inputs).sum(), weight), module(*inputs)
        with torch.no_grad():
            weight.zero_()
        assert_identical(torch.autograd.grad(out.sum(), weight), expected)


def test_a_leaf_that_lora_has_read_may_be_written():
    assert_no_effect(twins(built("LoRA with dropout")), inputs_written)


@every_kind
def test_torchs_own_way_of_allowing_writes(backend, kind):
    def written(module, inputs):
        inputs_written(module, [*inputs, *module.parameters()])

    with allow_mutation_on_saved_tensors():
        actual, expected = (gradients(module, written) for module in twins(built(kind)))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


class Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("keep", ["projections", "fp8", "input"])
@every_kind
def test_no_gradient_stays_none(kind, keep, checkpointed):
    if "grouped_mm" in kind and not hasattr(F, "grouped_mm"):
        pytest.skip("transformers' substitute for grouped_mm gives zeros")
    for module in twins(built(kind), keep=keep)[::-1]:
        inputs = [randn(6, 16).requires_grad_(), randn(6, 3).topk(2).indices, randn(6, 2)]
        function = partial(checkpoint, call, use_reentrant=False) if checkpointed else call
        Blocked.apply(function(module, *inputs)).sum().backward()
        assert {x.grad for x in sources_of(module, inputs)} == {None}


FUNCTIONS = {
    "silu": fa.silu,
    "silu_mul": lambda x: fa.silu_mul(x, x),
    "SiLUMul": lambda x: fa.SiLUMul.apply(x, x),
    "relu": lambda x: twins(nn.ReLU())[0](x),
    "the FP8 cache": fa.te.SwiGLU(cache_quantized_input=True),
    "a gradient": lambda x: torch.autograd.grad(fa.silu(x).sum(), x, create_graph=True)[0],
    "laplacian": lambda x: fa.laplacian(torch.tanh, x)[2],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_gradient_stays_none_through_an_activation(backend, name):
    x = randn(3, 4).requires_grad_()
    Blocked.apply(FUNCTIONS[name](x)).sum().backward()
    assert x.grad is None


def switched(layer):
    layer.set_adapter("other")


def switched_and_still_trained(layer):
    layer.set_adapter("other")
    layer.lora_A.requires_grad_(), layer.lora_B.requires_grad_()


SWITCHES = {
    "to another rank": switched,
    "with every adapter trained": switched_and_still_trained,
    "to one more": lambda layer: layer.set_adapter(["default", "other"]),
    "merged": lambda layer: layer.merge(),
    "disabled": lambda layer: layer.enable_adapters(False),
    "merged and disabled": lambda layer: (layer.merge(), layer.enable_adapters(False)),
}


@pytest.mark.parametrize(
    "layers", [slice(None), slice(1, 2), slice(2, 3)], ids=["all", "up", "down"]
)
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_of_adapters_before_a_checkpoints_backward(switch, layers):
    """Ranks 4 and 2 are both padded to 8. It must give the forward's gradient, or refuse."""
    module = with_lora(with_lora(MLP(), r=4), "other", r=2)
    for layer in lora_layers(module):
        layer.set_adapter("default")
    plain, x = copy.deepcopy(module), example().requires_grad_()
    fa.fuse(module)
    out = checkpoint(module, x, use_reentrant=False)
    for layer in lora_layers(module)[layers]:
        SWITCHES[switch](layer)
    try:
        actual = torch.autograd.grad(out.sum(), x)
    except CheckpointError:
        assert switch != "with every adapter trained"
    else:
        torch.testing.assert_close(actual, torch.autograd.grad(plain(x).sum(), x))


def test_a_merged_layer_that_is_disabled_unmerges_itself_under_a_checkpoint():
    modules, x = twins(with_lora(MLP())), example()
    for layer in (layer for module in modules for layer in lora_layers(module)):
        layer.merge()
        layer.enable_adapters(False)
    torch.testing.assert_close(
        *(step(m, x, partial(checkpoint, m, use_reentrant=False)) for m in modules)
    )


CHECKPOINTED = {
    "an MLP": MLP,
    "LoRA": lambda: with_lora(MLP()),
    "a LoRA layer": lambda: with_lora(nn.Sequential(MLP().up_proj), targets=["0"]),
}


@pytest.mark.parametrize("kind", CHECKPOINTED)
def test_a_checkpoint_holds_no_weight_before_its_recomputation_or_after_its_backward(kind):
    """Offloading replaces a weight's data, and expects the old memory to be freed."""
    (fused, plain), x = twins(CHECKPOINTED[kind]()), example().requires_grad_()
    out = checkpoint(fused, x, use_reentrant=False).sin().sum()
    for factor in 1, 2, 3:
        memory = [StorageWeakRef(p.untyped_storage()) for p in fused.parameters()]
        for parameter in fused.parameters():
            parameter.data = parameter.data.clone()
        assert all(each.expired() for each in memory)
        actual = torch.autograd.grad(factor * out, sources_of(fused, [x]), retain_graph=True)
        expected = torch.autograd.grad(factor * plain(x).sin().sum(), sources_of(plain, [x]))
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("kind", CHECKPOINTED)
def test_a_checkpoints_input_may_come_back_in_another_layout(kind, is_trained):
    x = example(4, 5).requires_grad_()

    def grad(module):
        with saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
            out = checkpoint(module.requires_grad_(is_trained), x.t(), use_reentrant=False)
        return torch.autograd.grad(out.sin().sum(), x)

    torch.testing.assert_close(*map(grad, twins(CHECKPOINTED[kind]())))


@pytest.mark.parametrize("kind", CHECKPOINTED)
def test_selective_checkpointing_after_an_ordinary_step(kind):
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    options = {"context_fn": partial(create_selective_checkpoint_contexts, products)}
    (fused, plain), x = twins(CHECKPOINTED[kind]()), example()
    for _ in range(3):
        fused(x.clone().requires_grad_()).sum().backward()
    selectively = partial(checkpoint, fused, use_reentrant=False, **options)
    torch.testing.assert_close(step(fused, x, selectively), step(plain, x))


def nested(module, x):
    inner = partial(checkpoint, module, use_reentrant=False)
    return checkpoint(lambda x: inner(x).sin() * module(2 * x), x, use_reentrant=False)


def with_a_gradient_inside(module, x):
    def function(x):
        out = module(x).sin()
        return out * torch.autograd.grad(out.sum(), x, create_graph=True)[0].sum()

    return checkpoint(function, x, use_reentrant=False)


def with_a_result_unused(module, x):
    outs = checkpoint(lambda x: [module(k * x) for k in (1, 2, 3)], x, use_reentrant=False)
    return outs[1]


@pytest.mark.parametrize("use", [nested, with_a_gradient_inside, with_a_result_unused])
@pytest.mark.parametrize("kind", CHECKPOINTED)
def test_two_derivatives_through_unusual_checkpoints(kind, use):
    x = example().requires_grad_()

    def derivatives(module):
        sources = sources_of(module, [x])
        first = torch.autograd.grad(use(module, x).sin().sum(), sources, create_graph=True)
        return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), sources)

    torch.testing.assert_close(*map(derivatives, twins(CHECKPOINTED[kind]())))


def projections_only(self, x):
    return self.act_fn(self.gate_proj(x)) * self.up_proj(x)


@pytest.mark.parametrize("kind", ["gated", "no down projection", "relu"])
@pytest.mark.parametrize("backend", ["torch"], indirect=True)  # The interpreter leaves cycles.
def test_a_checkpoint_that_stops_early_leaves_no_tensor_behind(backend, kind, request):
    module = {"gated": MLP(), "no down projection": with_forward(projections_only, MLP)}.get(kind)
    module = nn.Sequential(nn.ReLU()) if module is None else module
    assert fa.fuse(module).fused

    def tensors_after_a_step():
        checkpoint(module, example().requires_grad_(), use_reentrant=False).sum().backward()
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    gc.disable()
    request.addfinalizer(gc.enable)
    assert tensors_after_a_step() >= tensors_after_a_step()


def test_adapters_of_one_rank_that_are_switched_beside_called_layers_raise():
    module = with_lora(built("LoRA on hooked layers"), "other", r=8).to(DEVICE)

    def switch_to(name):
        for layer in lora_layers(module):
            layer.set_adapter(name)

    switch_to("default")
    fa.fuse(module)
    out = checkpoint(module, randn(5, 16).requires_grad_(), use_reentrant=False)
    switch_to("other")
    with pytest.raises(CheckpointError, match="adapters have been switched"):
        out.sum().backward()
