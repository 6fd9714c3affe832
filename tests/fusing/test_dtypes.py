"""A fused module's values have the dtypes that its twin's do, wherever they can be seen."""

import operator
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from transformers.activations import NewGELUActivation, ReLUSquaredActivation

from support import DEVICE, compiled, fa, private
from twins import MLP, assert_alike, example, step, twins, wide_tensors, with_forward


@pytest.fixture
def autocast():
    """A GPU's autocast takes powers to float32. The CPU's is made to do the same here."""

    def power(x, exponent):
        with torch.autocast("cpu", enabled=False):
            return x.float().pow(exponent)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("pow.Tensor_Scalar", power, "AutocastCPU")
        yield torch.autocast(DEVICE, torch.float16)


def test_of_all_that_is_recognised_cudas_own_autocast_widens_only_powers(request):
    algebra, calls = private("_fusing.trace.algebra"), private("_fusing.bind.routes")
    special = {"gelu_tanh": partial(F.gelu, approximate="tanh"), "gelu": F.gelu, "silu": F.silu}
    # Without a GPU, `torch.autocast` declines to turn on. Its rules do apply to fake tensors.
    torch.set_autocast_enabled("cuda", True)
    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    with FakeTensorMode():
        x = torch.empty(3, dtype=torch.float16, device="cuda")
        results = {name: (special.get(name) or getattr(torch, name))(x) for name in algebra.UNARY}
        results |= {name: getattr(operator, name)(x, 2) for name in algebra.BINARY}
        assert calls.dtype_after(x, False, True) is results["pow"].dtype is torch.float32
    assert {name for name, y in results.items() if y.dtype is not x.dtype} == {"pow", "square"}


def product(self, x):
    return self.act_fn(self.gate_proj(x)) * self.up_proj(x)


def branches_on_the_dtype(self, x):
    hidden = product(self, x)
    return self.down_proj(hidden) * (2 if hidden.dtype == torch.float32 else 3)


def branches_first(self, x):
    hidden = product(self, x)
    if hidden.dtype == torch.float32:
        return self.down_proj(hidden) * 2
    return self.down_proj(hidden)


def multiplies_in_place(self, x):
    hidden = self.up_proj(x).mul_(self.act_fn(self.gate_proj(x)))
    if hidden.dtype == torch.float32:
        return self.down_proj(hidden) * 2
    return self.down_proj(hidden)


FORWARDS = {
    "the activation alone": lambda self, x: self.act_fn(self.gate_proj(x)),
    "the product": product,
    "dropout": lambda self, x: self.down_proj(F.dropout(product(self, x), 0.5)),
    "the whole MLP": MLP.forward,
    "a dtype that is read later": branches_on_the_dtype,
    "a dtype that is read first": branches_first,
    "a product in place": multiplies_in_place,
}


@pytest.mark.parametrize("activation", [NewGELUActivation, ReLUSquaredActivation, nn.SiLU])
@pytest.mark.parametrize("kind", FORWARDS)
def test_under_an_autocast_that_widens_powers(backend, autocast, kind, activation):
    module = with_forward(FORWARDS[kind], MLP, act_fn=activation()).float()
    fused, plain = twins(module)
    assert fa.explain(fused).fused
    x = example().float()
    actual, expected = (step(twin, x / 2, autocast(twin)) for twin in (fused, plain))
    assert_close_in_float16(actual, expected)


def assert_close_in_float16(actual, expected):
    """The twin rounds each of its steps, so the error is relative to the largest value."""
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.01 * theirs.abs().max().item())


def test_a_widened_power_compiles(autocast):
    fused, plain = twins(with_forward(product, MLP, act_fn=ReLUSquaredActivation()).float())
    x = example().float() / 2
    actual = step(fused, x, autocast(compiled(fused, backend="aot_eager")))
    assert_close_in_float16(actual, step(plain, x, autocast(plain)))


def test_a_widened_square_does_not_overflow(backend, autocast):
    fused, _ = twins(ReLUSquaredActivation())
    x = torch.tensor([300.0], dtype=torch.float16, device=DEVICE)
    assert autocast(fused)(x).item() == 90000


def test_nothing_is_widened_for_a_linear_layer_that_would_narrow_it_again(backend, autocast):
    fused, _ = twins(MLP(NewGELUActivation()).half())
    with autocast:
        assert wide_tensors(fused, example().half()) == 2


def test_the_dtype_of_the_product_may_be_read_after_its_projection(backend):
    def forward(self, x):
        hidden = product(self, x)
        return self.down_proj(hidden).to(hidden.dtype)

    fused, plain = twins(with_forward(forward, MLP))
    assert fa.explain(fused).fused == [""]
    assert_alike(fused, plain)


def in_float32(activation):
    def forward(self, x):
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj((activation(gate.float()) * up.float()).to(gate.dtype))

    return forward


def with_product(function):
    return lambda self, x: self.down_proj(function(self.gate_proj(x), self.up_proj(x)))


# A forward, with a gate, an up and a gradient at which only its own order of steps is finite.
NEAR_OVERFLOW = {
    "float()": (in_float32(lambda g: F.relu(g).square()), 300, 0.01, 0.1),
    "its backward": (in_float32(F.silu), -8, 30000, 10),
    "another order": (with_product(lambda g, u: F.relu(g) * (F.relu(g) * u)), 300, 0.01, 0.1),
    "an early scale": (with_product(lambda g, u: F.silu(g) * 0.01 * u), 300, 300, 1),
    "autocast": (with_product(lambda g, u: F.relu(g).square() * u), 300, 0.01, 0.1),
}


@pytest.mark.parametrize("kind", NEAR_OVERFLOW)
def test_float16_is_finite_wherever_the_modules_own_steps_are(backend, autocast, kind):
    forward, gate, up, grad = NEAR_OVERFLOW[kind]
    layers = {name: nn.Linear(1, 1, bias=False) for name in ("gate_proj", "up_proj", "down_proj")}
    for layer, value in zip(layers.values(), (gate, up, 1)):
        nn.init.constant_(layer.weight, value)
    modules, results = twins(with_forward(forward, **layers).to(DEVICE, torch.float16)), []
    for module in modules:
        call = autocast(module) if kind == "autocast" else module
        out = call(torch.ones(1, 1, dtype=torch.float16, device=DEVICE))
        results.append(
            [out, *torch.autograd.grad(out, module.parameters(), torch.full_like(out, grad))]
        )
    assert fa.explain(modules[0]).fused == [""] and all(y.isfinite() for y in results[1])
    assert_close_in_float16(*results)


INEXACT = {
    "Bloom's GELU": lambda x: x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))),
    "a rounded root": lambda x: x * 0.5 * (1 + torch.erf(x * 0.707106781)),
    "nearly no scale": lambda x: F.silu(x) * 1.000000001,
}


@pytest.mark.parametrize("kind", [*INEXACT, "float()"])
def test_float64_notices_what_float32_cannot(kind):
    module = MLP(INEXACT[kind]) if kind in INEXACT else with_forward(in_float32(F.silu), MLP)
    (fused, plain), x = twins(module), example()
    torch.testing.assert_close(step(fused, x), step(plain, x), rtol=1e-14, atol=1e-14)
    assert wide_tensors(fused.float(), x.float()) == 2
