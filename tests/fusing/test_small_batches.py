"""An MLP whose activation is one kernel of torch's trains small batches by its own steps."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from kinds import with_lora
from support import DEVICE, assert_identical, fa, forget_plans, needs_gpu, private, randn
from twins import MLP, WIDTH, example, step, twins, wide_tensors, with_forward

FEWEST = 6


@pytest.fixture(autouse=True)
def no_batch_is_too_small():
    """This replaces the fixture that turns the rule off."""
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def slow_host(monkeypatch):
    """The tests' MLPs need FEWEST tokens, on the CPU too."""
    work = FEWEST * WIDTH * 1024
    monkeypatch.setattr(private("_host.devices"), "small_batch_limit", lambda device: work)


def listed(*middle, dtype=torch.float64):
    return nn.Sequential(nn.Linear(4, WIDTH), *middle, nn.Linear(WIDTH, 4)).to(DEVICE, dtype)


def hooked(index, dtype=torch.float64):
    module = listed(nn.GELU(), dtype=dtype)
    module[index].register_forward_hook(lambda _, x, y: -y)
    return module


def is_left_to_torch(module):
    (details,) = fa.explain(module).details.values()
    return "faster on few tokens" in details


SMALL_ONES_LOSE = {
    "gelu": lambda: listed(nn.GELU()),
    "relu in place": lambda: listed(nn.ReLU(inplace=True)),
    "dropout": lambda: listed(nn.GELU(), nn.Dropout(0.5), dtype=torch.float16),
    "a hook before": lambda: hooked(0),
    "a hook after": lambda: hooked(2, torch.float16),
    "alone": lambda: nn.Sequential(nn.Linear(4, WIDTH), nn.SiLU()).to(DEVICE, torch.float16),
}


@pytest.mark.parametrize("kind", SMALL_ONES_LOSE)
def test_the_route_follows_each_batch(slow_host, kind):
    fused, plain = twins(SMALL_ONES_LOSE[kind]())
    for tokens in FEWEST - 1, FEWEST, 1, 4 * FEWEST, FEWEST - 1:
        x = example(1, tokens, 4).to(fused[0].weight.dtype)
        fused(x)
        assert is_left_to_torch(fused) == (tokens < FEWEST)
        if tokens < FEWEST:
            assert_identical(step(fused, x)[:-2], step(plain, x)[:-2])


@pytest.mark.parametrize(
    "build",
    [
        lambda: twins(MLP())[0],
        lambda: twins(listed(with_forward(lambda self, x: x * torch.sigmoid(1.702 * x))))[0],
        lambda: twins(listed(fa.Activation("gelu")))[0],
        lambda: twins(listed(nn.GELU()), keep="projections")[0],
        lambda: twins(listed(nn.GELU()), cache_quantized_input=True)[0],
        lambda: twins(with_lora(listed(nn.GELU()), targets=["0", "2"]))[0],
        lambda: twins(listed(nn.GELU()).requires_grad_(False))[0],
        lambda: twins(nn.SiLU())[0],
    ],
    ids=["gated", "written out", "ours", "keep", "FP8", "LoRA", "frozen", "alone in float64"],
)
def test_whatever_gains_or_was_asked_for_stays_fused(slow_host, build):
    module = build()
    module(example(1, 4).requires_grad_(isinstance(module, nn.SiLU)))
    assert not is_left_to_torch(module)


def test_inference_stays_fused(slow_host):
    fused, _ = twins(listed(nn.GELU()))
    with torch.no_grad():
        fused(example(1, 4))
    assert not is_left_to_torch(fused)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_by_the_same_route(slow_host, is_reentrant):
    def gradients(module):
        torch.manual_seed(0)
        batches = [example(tokens, 4).requires_grad_() for tokens in (2, 2 * FEWEST, 3)]
        outs = [checkpoint(module, x, use_reentrant=is_reentrant) for x in batches]
        torch.cat(outs).sin().sum().backward()
        return [leaf.grad for leaf in (*batches, *module.parameters())]

    fused, plain = twins(listed(nn.GELU()))
    torch.testing.assert_close(gradients(fused), gradients(plain))


def test_the_cpu_keeps_its_memory_saving():
    fused, _ = twins(listed(nn.GELU()).cpu())
    assert wide_tensors(fused, example(1, 4).cpu()) == 1


@needs_gpu
def test_on_a_gpu_a_large_batch_is_fused_and_a_small_one_is_not():
    layers = nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)
    fused, _ = twins(nn.Sequential(*layers).to(DEVICE, torch.float16))
    for tokens, kept in (1024, 2), (16384, 1):
        assert wide_tensors(fused, randn(tokens, 1024, dtype=torch.float16), 4096) == kept
