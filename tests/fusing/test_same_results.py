"""A fused module computes what its twin does, whatever it reads and whatever intercepts it."""

import contextlib
import functools
import math
import random
import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from support import (
    ACTIVATIONS,
    DEVICE,
    by_name,
    compiled,
    exhaustive,
    fa,
    falls_back,
    forget_plans,
    stops_fusing,
    tensor,
    torch_is_exhaustive,
    triton_is_exhaustive,
    value_and_grads,
)
from twins import MLP, WIDTH, assert_alike, example, step, twins, wide_tensors, with_forward

pytestmark = stops_fusing
BETA, SETTINGS = 1.0, SimpleNamespace(beta=1.0, betas=[1.0])

ALMOST_AN_ACTIVATION = {
    "a comparison": lambda x: torch.sigmoid(x) * (x != 0),
    "an equality": lambda x: F.silu(x) + (x == 20) * 1.0,
    "a bump": lambda x: F.silu(x) + F.relu(1 - (x - 20) ** 2),
    "a smooth bump": lambda x: (
        F.silu(x) + (1e6 * (x - 19.99)).sigmoid() * (1e6 * (20.01 - x)).sigmoid()
    ),
    "another slope at 0": lambda x: x + F.relu(-x),
    "rounding": lambda x: F.silu((x + 1e15) - 1e15),
    "nearly silu": lambda x: x * torch.sigmoid(x + 1e-5),
}


@pytest.mark.parametrize("kind", ALMOST_AN_ACTIVATION)
def test_what_is_only_almost_an_activation(backend, kind):
    function = ALMOST_AN_ACTIVATION[kind]
    x = tensor([[0, 20, -20, 0.3]], torch.float64)
    assert_alike(*twins(with_forward(lambda self, x: function(x))), x)
    mlp = MLP(function)
    with torch.no_grad():
        mlp.gate_proj.weight.zero_()
        mlp.gate_proj.bias.copy_(x.repeat(1, WIDTH // 4)[0])
    assert_alike(*twins(mlp))


def from_a_cell():
    beta = 1.0

    def change():
        nonlocal beta
        beta = 2.0

    return lambda x: x * torch.sigmoid(beta * x), change


SOURCES = ["cell", "attribute", "item", "default", "function", "code", "keyword", "new keyword"]


@pytest.mark.parametrize(
    "source, compiling",
    [("global", False), ("global", True), *[(source, False) for source in SOURCES]]
    + [exhaustive(source, True) for source in SOURCES],
)
def test_whatever_is_read_from_outside_may_change(source, compiling, monkeypatch):
    def by_default(x, beta=1.0):
        return x * torch.sigmoid(beta * x)

    def reloaded(x, beta=1.0):
        return x * torch.sigmoid(2 * beta * x)

    sloped, bare = partial(F.leaky_relu, negative_slope=0.1), partial(F.leaky_relu)
    function, change = {
        "keyword": (sloped, partial(sloped.keywords.update, negative_slope=0.5)),
        "new keyword": (bare, partial(bare.keywords.update, negative_slope=0.5)),
        "global": (
            lambda x: x * torch.sigmoid(BETA * x),
            partial(monkeypatch.setattr, sys.modules[__name__], "BETA", 2.0),
        ),
        "cell": from_a_cell(),
        "attribute": (
            lambda x: x * torch.sigmoid(SETTINGS.beta * x),
            partial(monkeypatch.setattr, SETTINGS, "beta", 2.0),
        ),
        "item": (
            lambda x: x * torch.sigmoid(SETTINGS.betas[0] * x),
            partial(monkeypatch.setattr, SETTINGS, "betas", [2.0]),
        ),
        "default": (by_default, partial(setattr, by_default, "__defaults__", (2.0,))),
        "function": (lambda x: F.mish(x), partial(monkeypatch.setattr, F, "mish", torch.tanh)),
        "code": (by_default, partial(setattr, by_default, "__code__", reloaded.__code__)),
    }[source]
    fused, plain = twins(MLP(function))
    plain.act_fn = function  # A copy of a partial would not change with it.
    assert fa.explain(fused).fused == ([] if source == "function" else [""])
    call, x = compiled(fused, backend="aot_eager") if compiling else fused, example()
    before = step(fused, x, call)
    change()
    torch.testing.assert_close(step(fused, x, call), step(plain, x))
    assert not torch.allclose(before[0], plain(x))


@torch_is_exhaustive
def test_it_compiles_when_every_size_and_number_is_symbolic(backend):
    module = with_forward(lambda self, x: MLP.forward(self, x) * self.scale, MLP, scale=0.5)
    fused, plain = twins(module)
    call = compiled(fused, dynamic=True)
    for rows, stance in (5, "default"), (7, "fail_on_recompile"):
        x = example(rows, 4)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(step(fused, x, call), step(plain, x))


def test_its_own_numbers_do_not_make_dynamo_start_again():
    def forward(self, x):
        gate, up = self.gate_proj(x).clamp(max=0.25), self.up_proj(x) + 1.5
        return self.down_proj(self.act_fn(gate) * up) * 0.5

    def counting(graph, inputs):
        attempts.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    attempts, x = [], example()
    fused, plain = twins(with_forward(forward, MLP))
    call = compiled(fused, dynamic=True, backend=counting)
    torch.testing.assert_close(call(x), plain(x))
    assert len(attempts) == 1
    assert "fused_activations" in attempts[0].code


FACTORS = {
    "torch.rand": lambda self: torch.rand(()).item(),
    "random.random": lambda self: random.random(),
    "a property": lambda self: self.noise,
    "grad mode": lambda self: 2.0 if torch.is_grad_enabled() else 3.0,
    "a buffer's value": lambda self: self.count.add_(1).item(),
}


@pytest.mark.parametrize("kind", FACTORS)
def test_what_differs_from_call_to_call(kind):
    factor = FACTORS[kind]

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) * factor(self))

    module = with_forward(forward, MLP, count=nn.Buffer(tensor(0.0)))
    type(module).noise = property(lambda self: random.random())
    results, x = [], example()
    for twin in twins(module):
        random.seed(0)
        results.append([step(twin, x), step(twin, x)])
    torch.testing.assert_close(*results)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, WIDTH)
        self.calls, self.record = 1, SimpleNamespace(calls=[1])

    def forward(self, x):
        self.calls += 1
        self.record.calls[0] += 1
        return super().forward(x)


@pytest.mark.parametrize("read", [lambda child: child.calls, lambda child: child.record.calls[0]])
def test_a_child_may_change_what_is_read_from_it_after_its_call(read):
    def forward(self, x):
        product = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(product * read(self.up_proj))

    module = with_forward(forward, MLP, up_proj=Counting())
    assert_alike(*twins(module.to(DEVICE, torch.float64)))


def add_if_any(out, extra):
    return out if extra is None else out + extra


def with_optional_adapter(self, x):
    out, extra = MLP.forward(self, x), self.adapter(x)
    if extra is not None:
        out = out + extra
    return out


ASKS_FOR_NONE = {
    "a variable": with_optional_adapter,
    "in a helper": lambda self, x: add_if_any(MLP.forward(self, x), self.adapter(x)),
    "as a value": lambda self, x: MLP.forward(self, x) * (1 + (self.adapter(x) is None)),
}


@pytest.mark.parametrize("kind", ASKS_FOR_NONE)
def test_a_child_may_return_none(kind):
    adapter = with_forward(lambda self, x: None, unused=nn.Identity())
    assert_alike(*twins(with_forward(ASKS_FOR_NONE[kind], MLP, adapter=adapter)))


def test_a_test_for_none_before_any_child_is_called_is_no_obstacle():
    def forward(self, x, **options):
        return MLP.forward(self, x if options.get("scale") is None else 2 * x)

    module = with_forward(forward, MLP)
    module.up_proj = nn.Sequential(module.up_proj)
    assert fa.fuse(module).fused == [""] and wide_tensors(module) == 2


ASKS_A_DTYPE = {
    "its truth": lambda x: 2.0 if x.dtype.is_complex else 3.0,
    "its equality": lambda x: 2.0 if x.dtype.is_floating_point == 1 else 3.0,
}


@pytest.mark.parametrize("kind", ASKS_A_DTYPE)
def test_an_attribute_of_a_dtype_is_not_taken_for_a_tensors_method(kind):
    factor = ASKS_A_DTYPE[kind]
    assert_alike(*twins(with_forward(lambda self, x: MLP.forward(self, x) * factor(x), MLP)))


class FakeQuantization(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear:
            x, weight, *rest = args
            args = x, weight + ((4 * weight).round() / 4 - weight).detach(), *rest
        return function(*args, **(kwargs or {}))


class WithoutSiLU(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        function = (
            torch.ops.aten.tanh.default if function is torch.ops.aten.silu.default else function
        )
        return function(*args, **(kwargs or {}))


def patched(owner, name):
    original = getattr(owner, name)
    doubled = functools.wraps(original)(lambda *args, **kwargs: 2 * original(*args, **kwargs))
    return mock.patch.object(owner, name, doubled)


INTERCEPTORS = {
    "a function mode": FakeQuantization,
    "a dispatch mode": WithoutSiLU,
    "Linear.forward": partial(patched, nn.Linear, "forward"),
    "Linear.__call__": partial(patched, nn.Linear, "__call__"),
    "Module._call_impl": partial(patched, nn.Module, "_call_impl"),
    "SiLU.forward": partial(patched, nn.SiLU, "forward"),
    "F.linear": partial(patched, F, "linear"),
    "F.silu": partial(patched, F, "silu"),
    "Tensor.__mul__": partial(patched, torch.Tensor, "__mul__"),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", INTERCEPTORS)
def test_whatever_intercepts_a_call_is_honoured(backend, kind, when):
    forget_plans()  # A first call takes other code than later ones.
    with contextlib.ExitStack() as stack:
        if when == "before":
            stack.enter_context(INTERCEPTORS[kind]())
        fused, plain = twins(MLP())
        if when == "after":
            assert_alike(fused, plain)
            stack.enter_context(INTERCEPTORS[kind]())
        assert_alike(fused, plain)
    fa.fuse(fused)
    assert wide_tensors(fused) == 2


def test_selective_checkpointing_sees_the_fused_module():
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    out = checkpoint(twins(MLP())[0], example(), use_reentrant=False, context_fn=contexts)
    assert type(out.grad_fn).__name__ == "StandInBackward"


PATCHED_BELOW = {
    "F.gelu": (nn.GELU(), F, "gelu"),
    "torch.relu": (nn.ReLU(), torch, "relu"),
    "torch.relu_": (nn.ReLU(inplace=True), torch, "relu_"),
    "Tensor.sigmoid": (F.sigmoid, torch.Tensor, "sigmoid"),
    "Tensor.tanh": (F.tanh, torch.Tensor, "tanh"),
}


@pytest.mark.parametrize("kind", PATCHED_BELOW)
def test_a_patch_of_what_an_activation_calls_applies_once(backend, kind):
    activation, owner, name = PATCHED_BELOW[kind]
    fused, plain = twins(MLP(activation))
    assert fa.explain(fused).fused == [""]
    with patched(owner, name):
        assert_alike(fused, plain)


@pytest.mark.parametrize("kind", ["torch.relu", "Tensor.tanh"])
def test_a_patch_that_comes_between_two_compilations(kind):
    activation, owner, name = PATCHED_BELOW[kind]
    modules, x = twins(MLP(activation)), example()
    for context in contextlib.nullcontext(), patched(owner, name):
        with context:
            torch.testing.assert_close(*(step(m, x, compiled(m, backend="eager")) for m in modules))


def test_a_function_mode_is_honoured_when_compiled_and_a_default_device_is_no_obstacle():
    (fused, plain), x = twins(MLP()), example()
    with FakeQuantization():
        call = compiled(fused, backend="aot_eager")
        torch.testing.assert_close(step(fused, x, call), step(plain, x))
    with torch.device(DEVICE):
        assert wide_tensors(fused) == 2


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result if function in (F.silu, F.linear) else result


@pytest.mark.parametrize("where", ["input", "gate_proj", "up_proj", "down_proj"])
def test_a_tensor_subclass_sees_every_call(where):
    modules, x = twins(MLP()), example()
    for module in modules if where != "input" else ():
        linear = getattr(module, where)
        linear.weight = nn.Parameter(linear.weight.detach().as_subclass(Doubling))
    results = [step(m, x.as_subclass(Doubling) if where == "input" else x) for m in modules]
    torch.testing.assert_close(*results)


def as_buffer(mlp):
    weight = mlp.up_proj.weight.detach()
    del mlp.up_proj.weight
    mlp.up_proj.weight = nn.Buffer(weight)


def with_sparse_weight(mlp):
    mlp.down_proj.weight = nn.Parameter(mlp.down_proj.weight.detach().to_sparse(), False)
    mlp.down_proj.bias = None


UNUSUAL = {
    "a buffer for a weight": as_buffer,
    "a mask for up": lambda mlp: mlp.up_proj.register_forward_hook(lambda *call: call[-1] > 0),
    "a number for up": lambda mlp: mlp.up_proj.register_forward_hook(lambda *call: 2.0),
    "a CPU scalar": lambda mlp: mlp.up_proj.register_forward_hook(lambda *_: torch.tensor(2.0)),
    "a sparse weight": with_sparse_weight,
    "a broadcast bias": lambda mlp: setattr(mlp.down_proj, "bias", nn.Parameter(example(1))),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_what_works_unfused_works_fused(backend, kind):
    assert_alike(*twins(MLP()))
    modules = twins(MLP())
    for module in modules:
        torch.manual_seed(0)
        UNUSUAL[kind](module)
    assert_alike(*modules)


WRITTEN_OUT = {
    "sigmoid": nn.Sigmoid(),
    "tanh": nn.Tanh(),
    "relu": nn.ReLU(),
    "squared relu": with_forward(lambda self, x: F.relu(x).square()),
    "gelu": with_forward(lambda self, x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))),
}


@pytest.mark.parametrize("kind", WRITTEN_OUT)
def test_an_input_that_torch_does_not_save_may_be_overwritten(backend, kind):
    def forward(self, x):
        h = self.linear(x)
        for _ in range(1):  # The loop keeps this forward from being fused as a whole.
            h *= self.act(h)
        return h

    model = with_forward(forward, linear=nn.Linear(4, 4), act=WRITTEN_OUT[kind])
    model, plain = twins(model.to(DEVICE, torch.float64))
    assert fa.explain(model).fused == ["act"]
    assert_alike(model, plain)


def idle_hook(name):
    return lambda mlp: getattr(mlp, name).register_forward_hook(lambda *_: None)


WATCHERS = {
    "FlopCounterMode": lambda mlp: FlopCounterMode(display=False),
    "a function mode": lambda mlp: TorchFunctionModeThatWatches(),
    "a hook on act_fn": idle_hook("act_fn"),
    "a hook on down_proj": idle_hook("down_proj"),
}


class TorchFunctionModeThatWatches(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("kind", WATCHERS)
def test_a_recomputation_takes_the_path_of_its_forward(backend, kind, watched):
    """Two checkpoints are under way at once, and each calls the module twice."""

    def gradient(mlp):
        def watching(now):
            return WATCHERS[kind](mlp) if now == watched else contextlib.nullcontext()

        x = source.clone().requires_grad_()
        twice = partial(checkpoint, lambda x: mlp(mlp(x)), use_reentrant=False)
        first = twice(x)
        with watching("forward"):
            second = twice(first)
        total = twice(second).sum()
        with watching("backward"):
            total.backward(retain_graph=True)
        total.backward()
        return x.grad

    source = example()
    torch.testing.assert_close(*map(gradient, twins(MLP())))


@falls_back
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_selective_checkpointing_may_save_any_operation(backend, name):
    aten = torch.ops.aten
    saved = [aten.mul.Tensor, aten.addmm.default, aten.softplus.default]
    saved += [getattr(aten, op).default for op in ("silu", "gelu", "sigmoid", "tanh", "relu")]
    options = {"context_fn": partial(create_selective_checkpoint_contexts, saved)}

    def selectively(function):
        return partial(checkpoint, function, use_reentrant=False, **options)

    (fused, plain), x = twins(MLP(fa.Activation(name))), example()
    for ours, theirs, inputs in (fused, plain, [x]), (by_name(name), by_name(name), [x, x.cos()]):
        actual = value_and_grads(selectively(ours), inputs)
        torch.testing.assert_close(actual, value_and_grads(theirs, inputs))


def random_forward(rng):
    """The source of a small MLP's forward, which may or may not be one that we can fuse."""
    number = partial(rng.choice, ["self.a", "A", "2.0", "0.5", "self.table[0]", "self.scale"])
    gate = rng.choice(
        ["self.act(g)"] * 4
        + ["F.silu(g)", "g * torch.sigmoid({} * g)", "F.relu(g).square()", "self.function(g)"]
        + ["F.gelu(g.clamp(max={}))", "F.silu(g, inplace=True)", "g.tanh() * (g != {})"]
        + ["F.relu(g) - F.relu(g - {})", "F.silu(g) + {}", "self.act(g) * g"]
    ).format(number())
    up = rng.choice(["u"] * 4 + ["(u + {})", "u.clamp(max={})", "u * {}", "(u - {})", "u.sin()"])
    lines = rng.choice(
        [
            ["g = self.gate_proj(x)", "u = self.up_proj(x)"],
            ["u = self.up_proj(self.drop(x))", "g = self.gate_proj(self.drop(x))"],
            ["u, g = self.both(x).chunk(2, -1)"] * ("inplace" not in gate) or None,
            ["b = self.both(x)", "g, u = b[..., ::2], b[..., 1::2]"] * ("inplace" not in gate)
            or None,
        ]
    ) or ["g, u = self.gate_proj(x), self.up_proj(x)"]
    lines = [*lines, "h = " + " * ".join(rng.sample([f"({gate})", up.format(number())], 2))]
    between = ["h = self.drop(h)", f"h = h * {number()}", "if self.training: h = -h", "h = h + g"]
    between += ["if h.dtype != torch.float64: h = h * 3", "if self.a > 1: h = h.cos()"]
    after = ["y = y + x", "y *= A", "y = F.dropout(y, self.p, self.training)"]
    lines += [*rng.sample(between, rng.choice([0, 0, 1, 2])), "y = self.down_proj(h)"]
    return "\n    ".join(["def forward(self, x):", *lines, *rng.sample(after, 1), "return y"])


def random_change(rng, namespace):
    value, child = rng.choice([0.25, 1.0, 3.0]), rng.choice(["gate_proj", "down_proj", "act"])
    act = rng.choice([nn.GELU, nn.Tanh, nn.Mish, nn.ReLU])
    return rng.choice(
        [
            lambda m: namespace.update(A=value),
            lambda m: setattr(m, "a", value),
            lambda m: m.table.__setitem__(0, value),
            lambda m: m.scale.data.fill_(value),
            lambda m: setattr(m, "act", act()),
            lambda m: setattr(m, "function", torch.sigmoid),
            lambda m: m.train(value > 0.5),
            lambda m: setattr(m.drop, "p", value / 4),
            lambda m: setattr(m, "p", value / 4),
            lambda m: getattr(m, child).register_forward_hook(lambda *call: call[-1] + value),
            lambda m: getattr(m, child).requires_grad_(False),
        ]
    )


@pytest.mark.parametrize("seed", [0, 1, 2, *map(exhaustive, range(3, 6))])
@triton_is_exhaustive
def test_random_forwards_that_change_after_fusing(backend, seed):
    rng, fused_states = random.Random(seed), 0
    for _ in range(10):
        source, namespace = random_forward(rng), {"torch": torch, "F": F, "A": 1.5}
        exec(source, namespace)
        attributes = {"a": 0.7, "p": 0.0, "table": [1.0], "function": F.gelu, "act": nn.SiLU()}
        attributes |= {"drop": nn.Dropout(0.0), "both": nn.Linear(4, 2 * WIDTH)}
        attributes["scale"] = nn.Parameter(torch.tensor(1.0))
        module = with_forward(namespace["forward"], MLP, **attributes)
        modules = twins(module.to(DEVICE, torch.float64))
        for _ in range(4):
            fused_states += "" in fa.explain(module).fused
            try:
                assert_alike(*modules)
            except AssertionError as error:
                raise AssertionError(source) from error
            change = random_change(rng, namespace)
            for twin in modules:
                change(twin)
    assert fused_states >= 8
