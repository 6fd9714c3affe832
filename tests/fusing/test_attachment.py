"""Copies, pickles, scripts and traces of fused modules; their lifetime; the time fusing takes."""

import copy
import gc
import inspect
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from support import (
    ACTIVATIONS,
    DEVICE,
    fa,
    falls_back,
    needs_jit,
    one_warning,
    private,
    run_python,
    value_and_grads,
)
from twins import MLP, assert_alike, example, twins, wide_tensors, with_forward


def replica(module):
    """As nn.DataParallel makes one, whose weights are tensors and not parameters."""
    twin = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(twin, name, replica(child))
    for name, parameter in module._parameters.items():
        setattr(twin, name, parameter * 1)
    return twin


def shallow(module):
    twin = copy.copy(module)
    twin._modules = dict(twin._modules)
    return twin


@pytest.mark.parametrize("make", [shallow, copy.deepcopy, replica])
def test_a_copy_is_fused_and_runs_on_its_own_state(make):
    fused, plain = twins(MLP())
    first, second = make(fused), make(plain)
    other = MLP().up_proj
    for twin in first, second:
        twin.act_fn, twin.up_proj = nn.GELU(), other
    assert_alike(first, second)
    assert_alike(fused, plain)
    assert fa.explain(first).details[""].startswith("gated gelu with all the projections")
    fa.unfuse(first)
    assert (fa.explain(first).fused, fa.explain(fused).fused) == ([], [""])
    again = make(make(fused))
    del fused
    assert_alike(again, make(plain))


BY_HAND = {
    "dict": dict,
    "copy": lambda state: state.copy(),
    "unpacking": lambda state: {**state},
    "items": lambda state: dict(state.items()),
    "copy.copy": copy.copy,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("way", BY_HAND)
def test_a_copy_of_the_dict_runs_on_its_own_state(way):
    (fused, plain), other = twins(MLP()), MLP(nn.GELU())
    twin, x = object.__new__(MLP), example()
    vars(twin).update(BY_HAND[way](vars(fused)), _modules=dict(other._modules))
    assert_alike(twin, other)
    torch.testing.assert_close(twin.forward(x), other(x))
    assert fa.fuse(twin).fused == [""] and wide_tensors(twin) == wide_tensors(fused) == 2
    assert_alike(twin, other)
    assert_alike(fused, plain)
    fa.unfuse(fused)
    assert type(vars(fused)) is dict and vars(fused).keys() == vars(plain).keys()


def test_a_copy_of_a_parametrised_or_an_offloaded_module_runs_on_its_own_state():
    def parametrised():
        module = with_forward(lambda self, x: self.act(x), act=torch.tanh)
        module.unused = nn.Parameter(torch.ones(1))
        return nn.utils.parametrize.register_parametrization(module, "unused", nn.Identity())

    hooks = pytest.importorskip("accelerate.hooks")
    for module in parametrised(), with_forward(lambda self, x: self.act(x), act=torch.tanh):
        assert fa.fuse(module).fused == [""]
        if not hasattr(module, "unused"):
            hooks.add_hook_to_module(module, hooks.ModelHook())
        twin, x = copy.deepcopy(module), example()
        twin.act = torch.sigmoid
        with torch.no_grad():
            torch.testing.assert_close([module(x), twin(x)], [x.tanh(), x.sigmoid()])
        assert fa.explain(twin).fused == [""]
        fa.unfuse(twin)
        assert (fa.explain(twin).fused, fa.explain(module).fused) == ([], [""])


def test_a_class_with_its_own_way_of_pickling_keeps_it():
    module = with_forward(lambda self, x: x.tanh())
    type(module).__reduce__ = lambda self: (nn.Tanh, ())
    assert fa.fuse(module).fused == [""]
    assert type(copy.copy(module)) is type(pickle.loads(pickle.dumps(module))) is nn.Tanh


@pytest.mark.parametrize("library", ["pickle", "cloudpickle"])
def test_a_pickle_opens_without_this_build(library, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.GLU())
    assert fa.fuse(model).fused == ["1"]
    data = pytest.importorskip(library).dumps((model, x := torch.ones(4), model(x).detach()))
    assert fa.__name__.encode() not in data
    assert set(vars(pickle.loads(data)[0][1])) == set(vars(nn.SiLU()))
    (tmp_path / "model").write_bytes(data)
    code = f"import pickle; m, x, y = pickle.load(open({str(tmp_path / 'model')!r}, 'rb'))"
    assert run_python(f"{code}; print(m(x).allclose(y))", LOCAL_KERNELS=None) == "True\n"


def test_del_frees_a_fused_model_at_once():
    model = nn.Sequential(MLP(), nn.GELU())
    fa.fuse(model)
    model(example()).sum().backward()
    references = [weakref.ref(x) for x in (*model.modules(), *model.parameters())]
    gc.disable()
    try:
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_a_module_in_a_cycle_of_its_own_is_collected():
    class Swish(nn.Module):
        def __init__(self):
            super().__init__()
            self.beta, self.act = 1.0, lambda x: x * torch.sigmoid(self.beta * x)

        def forward(self, x):
            return self.act(x)

    module = Swish()
    assert fa.fuse(module).fused == [""]
    module(example())
    reference = weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None


def test_a_bound_forward_may_outlive_its_module():
    fused, plain = twins(MLP())
    forward, x = fused.forward, example()
    fused.act_fn = plain.act_fn = nn.GELU()
    del fused
    torch.testing.assert_close(forward(x), plain(x))


def test_the_forward_keeps_its_signature_and_its_class():
    fused, plain = twins(MLP())
    x = example()
    assert type(fused) is MLP and inspect.signature(fused.forward) == inspect.signature(
        plain.forward
    )
    assert wide_tensors(with_forward(lambda self, x: self.mlp(hidden_states=x), mlp=fused)) == 2
    with pytest.raises(TypeError, match="unexpected keyword argument 'x'"):
        fused(x=x)


def test_a_script_may_have_globals_named_like_builtins():
    namespace = dict.fromkeys(["type", "len", "list", "getattr"], "mine")
    exec("def forward(self, x): return x * x.sigmoid()", namespace)
    module, x = with_forward(namespace["forward"]), example()
    assert fa.fuse(module).fused == [""]
    torch.testing.assert_close([module(x), module(x=x)], [x * x.sigmoid()] * 2)


def traces_during(function):
    runner = private("_fusing.bind.runner")
    with mock.patch.object(runner, "recognise", wraps=runner.recognise) as recognise:
        function()
    return recognise.call_count


def scaled(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) * self.scale)


def test_modules_of_one_class_with_their_own_settings_are_traced_only_by_fuse():
    kind = type(with_forward(scaled, MLP))
    model = nn.Sequential(*(kind() for _ in range(32)))
    for i, mlp in enumerate(model):
        mlp.scale = 1 + i / 32
    assert len(fa.fuse(model).fused) == 32
    assert traces_during(lambda: [model(example()) for _ in range(2)]) == 0


def test_a_module_that_changes_on_every_call_is_given_up_and_one_that_toggles_is_not():
    modules, x = twins(with_forward(scaled, MLP, scale=1.0)), example()

    def run(scales):
        for scale in scales:
            for module in modules:
                module.scale = scale
            torch.testing.assert_close(*(module(x) for module in modules))

    assert traces_during(lambda: run([1.0, 2.0, 3.0] * 20)) == 2
    assert traces_during(lambda: run([4.0 + i // 60 for i in range(600)])) == 10
    with one_warning("stopped fusing a Custom.*changes on almost every call"):
        assert traces_during(lambda: run([i / 7 for i in range(1, 100)])) <= 8
    assert "changes on almost every call" in fa.explain(modules[0]).skipped[""]
    assert fa.fuse(modules[0]).fused == [""]


def test_the_work_of_fusing_does_not_double_with_each_line():
    lines = [f"x = x + self.block_{i}(x)" for i in range(26)] + ["x = x * x + x"] * 26
    lines += ["return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))"]
    namespace = {}
    blocks = {f"block_{i}": nn.Linear(4, 4) for i in range(26)}
    for kept in lines, [*lines[:-1], "return x"]:  # With a gate to find, and with none.
        exec("\n    ".join(["def forward(self, x):", *kept]), namespace)
        module = with_forward(namespace["forward"], MLP, **blocks)
        kind = private("_fusing.trace.algebra").Polynomial
        with mock.patch.object(kind, "__init__", autospec=True, side_effect=kind.__init__) as made:
            assert ("" in fa.fuse(module).fused) == (kept is lines)
        assert made.call_count < 20000


OUR_MODULES = [fa.Activation(name) for name in ACTIVATIONS] + [fa.te.ClampedSwiGLU(1.0)]
OUR_MODULES += [fa.Activation("softplus", beta=3), fa.te.SiTUGLU(1, 2, glu_interleave_size=2)]
OUR_MODULES += [fa.layers.FatreluAndMul(0.5)]
OUR_MODULES += [getattr(fa.te, name)() for name in fa.te.__all__ if name != "ScaledSwiGLU"]
OUR_MODULES += [getattr(fa.layers, name)() for name in fa.layers.__all__ if "MLP" not in name]
TRACERS = {
    "script": lambda module, x: torch.jit.script(module),
    "trace": lambda module, x: torch.jit.trace(module, x),
    "fx": lambda module, x: torch.fx.symbolic_trace(module),
}


@falls_back
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "tracer", [pytest.param(name, marks=[needs_jit] * (name != "fx")) for name in TRACERS]
)
def test_scripts_and_traces_get_the_plain_expression(tracer):
    small = nn.Sequential(nn.Linear(4, 4), nn.SiLU()).to(DEVICE, torch.float64)
    fused = [MLP(), small, nn.Sequential(MLP())]
    for module in fused:
        assert fa.fuse(module).fused
    for module in fused + [nn.Sequential(ours) for ours in OUR_MODULES] + OUR_MODULES[:1]:
        traced, x = TRACERS[tracer](module, example()), example(3, 4)
        torch.testing.assert_close(value_and_grads(traced, [x]), value_and_grads(module, [x]))
    assert all(fa.explain(module).fused for module in fused)


@needs_jit
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_module_of_two_tensors_can_be_scripted_and_traced():
    module, inputs = fa.te.ScaledSwiGLU(2), [example(3, 8), example(3)]
    for traced in torch.jit.script(module), torch.fx.symbolic_trace(module):
        torch.testing.assert_close(value_and_grads(traced, inputs), value_and_grads(module, inputs))


@pytest.mark.parametrize("name", ["silu", "gelu", "squared_relu"])
def test_activation_takes_a_jagged_tensor(name):
    parts, module = [example(2, 4), example(3, 4)], fa.Activation(name)
    out = module(torch.nested.as_nested_tensor(parts, layout=torch.jagged))
    torch.testing.assert_close(list(out.unbind()), [module(x) for x in parts])
