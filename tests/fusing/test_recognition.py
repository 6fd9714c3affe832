"""What `fuse` recognises and what it refuses, in modules written here and in transformers'."""

import enum
import gc
import importlib
import inspect
import math
import re
import weakref
from collections import Counter
from pathlib import Path
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models import assert_same, our_calls, transformers
from support import DEVICE, HAS_JIT, ROOT, fa, randn, stops_fusing, value_and_grads

LOG = []


def module_with(forward, **attributes):
    module = type("Custom", (nn.Module,), {"forward": forward})()
    children = {name: nn.Linear(4, 6) for name in ("gate_proj", "up_proj")}
    children |= {"both": nn.Linear(4, 12), "down": nn.Linear(6, 4), "norm": nn.LayerNorm(6)}
    for name, value in {**children, "act": nn.SiLU(), "limit": 0.5, **attributes}.items():
        setattr(module, name, value)
    return module.to(DEVICE, torch.float64)


def step(module, x):
    torch.manual_seed(1)
    return value_and_grads(module, [x])


def check(module):
    """Fuses it, and returns the report and the specs that then ran, with the same results."""
    x = 3 * randn(5, 4, dtype=torch.float64)
    expected = step(module, x)
    report = fa.fuse(module)
    with our_calls() as specs:
        torch.testing.assert_close(step(module, x), expected, rtol=1e-8, atol=1e-8)
        torch.manual_seed(1)
        torch.testing.assert_close(torch.no_grad()(module)(x), expected[0], rtol=1e-8, atol=1e-8)
    return report, set(specs)


def gate_last(self, x):
    up, gate = self.both(x).chunk(2, dim=-1)
    return self.down(up * F.gelu(gate, approximate="tanh"))


def interleaved(self, x):
    both = self.both(x)
    gate, up = both[..., ::2].clamp(max=self.limit), torch.clamp(both[..., 1::2], -1, 1)
    return self.down((1 + up) * (gate * torch.sigmoid(gate * 1.3)))


def up_first(self, x):
    up = self.up_proj(x)
    return self.down(self.gate_proj(x).relu().square() * up)


def spelled_out(self, x):
    g = self.gate_proj(x)
    return self.down(g * (1 + torch.erf(g / math.sqrt(2))) * self.up_proj(x) * 0.25)


PROVABLE = {
    "gate last": (gate_last, "gelu_tanh", "gate_last"),
    "interleaved": (interleaved, "quick_gelu", "interleaved"),
    "up first": (up_first, "squared_relu", None),
    "spelled out": (spelled_out, "gelu", None),
    "names exchanged": (lambda s, x: s.down(s.gate_proj(x) * s.act(s.up_proj(x))), "silu", None),
    "scaled": (lambda s, x: s.down(s.act(-2 * s.gate_proj(x)) * s.up_proj(x) * 3), "silu", None),
    "a norm": (lambda s, x: s.down(s.norm(s.act(s.gate_proj(x)) * s.up_proj(x))), "silu", None),
    "no down": (lambda s, x: s.gate_proj(x).sigmoid() * s.up_proj(x), "sigmoid", None),
}


@pytest.mark.parametrize("kind", PROVABLE)
def test_the_code_decides_and_not_the_names(backend, kind):
    forward, *expected = PROVABLE[kind]
    report, specs = check(module_with(forward))
    assert (report.fused, report.skipped) == ([""], {})
    assert [[spec.activation, spec.layout] for spec in specs] == [expected]


def usual(self, x):
    return self.down(self.act(self.gate_proj(x)) * self.up_proj(x))


def only_in_training(self, x):
    product = self.act(self.gate_proj(x)) * self.up_proj(x)
    return self.down(2 * product if self.training else product)


def logging(self, x):
    LOG.append(len(LOG))
    return self.down(self.act(self.gate_proj(x)) * self.up_proj(x))


def remembering(self, x):
    self.last = self.act(self.gate_proj(x))
    return self.down(self.last * self.up_proj(x))


def in_place(self, x):
    gate = self.act(self.gate_proj(x)) + 0
    gate *= self.up_proj(x)
    return self.down(gate)


def an_extra_call(self, x):
    self.both(x)
    return self.down(self.act(self.gate_proj(x)) * self.up_proj(x))


def odd_gate(self, x):
    both = self.both(x)
    return self.down(self.act(both[..., 1::2]) * both[..., ::2])


def gate_twice(self, x):
    gate, _ = self.both(x).chunk(2, -1)
    return self.down(self.act(gate) * gate)


def product(s, x, act=F.silu):
    return act(s.gate_proj(x)) * s.up_proj(x)


def on_values(self, x):
    product = self.act(self.gate_proj(x)) * self.up_proj(x)
    return self.down(product if x.sum() > 0 else -product)


def looping(self, x):
    product = self.act(self.gate_proj(x)) * self.up_proj(x)
    for _ in (1, 2):
        product = product * 2
    return self.down(product)


def halving(self, x):
    product, factor = self.act(self.gate_proj(x)) * self.up_proj(x), 1
    while factor > 0.3:
        factor /= 2
    return self.down(product * factor)


def forgiving(self, x):
    try:
        return self.down(self.act(self.gate_proj(x)) * self.up_proj(x))
    except TypeError:
        return x


def reusing_the_gate(self, x):
    gate = self.gate_proj(x)
    return self.down(self.act(gate) * self.up_proj(x) + gate)


def writing_meanwhile(self, x):
    x = x * 1
    gate = x.double().sigmoid()  # `double` returns x itself.
    x.mul_(2)
    return gate * self.up_proj(x)[:, :4]


FOLLOWED = {
    "a constant branch": only_in_training,
    "a helper": lambda s, x: s.down(product(s, x)),
    "in place": in_place,
    "a loop": looping,
    "an extra call": an_extra_call,
    "a default": lambda s, x, extra=None: s.act(s.gate_proj(x)) * s.up_proj(x),
    "dropout": lambda s, x: F.dropout(s.act(s.gate_proj(x)) * s.up_proj(x), 0.5, s.training),
    "a parameter": lambda s, x: s.act(s.gate_proj(x)) * s.up_proj(x) * s.norm.weight,
    "a residual": lambda s, x: s.down(s.act(s.gate_proj(x)) * s.up_proj(x)) + x,
    "two inputs": lambda s, x: s.down(s.act(s.gate_proj(x)) * s.up_proj(2 * x)),
}


@pytest.mark.parametrize("kind", FOLLOWED)
def test_other_code_around_the_gate_is_kept(kind):
    module = module_with(FOLLOWED[kind])
    report, specs = check(module)
    assert report.fused == [""] and [spec.activation for spec in specs] == ["silu"]
    x = randn(3, 4, dtype=torch.float64)
    torch.testing.assert_close(module.eval()(x), FOLLOWED[kind](module, x))


UNPROVABLE = {
    "has a branch on a tensor": on_values,
    "has a while loop": halving,
    "has a try": forgiving,
    "cannot be followed": logging,
    "changes more than": remembering,
    "tests an object": lambda s, x, y=(): s.act(s.gate_proj(x)) * s.up_proj(x) * (2 if y else 1),
    "does not gate|is not activation": lambda s, x: s.down(
        s.act(s.gate_proj(x)).detach() * s.up_proj(x)
    ),
    "calls rand": lambda s, x: s.act(s.gate_proj(x)) * s.up_proj(x) * torch.rand(()).item(),
    "uses .shape": lambda s, x: s.act(s.gate_proj(x)) * s.up_proj(x) * x.shape[0],
    "with `is`": lambda s, x: s.act(s.gate_proj(x)) * s.up_proj(x) * (s.act is s.act),
    "does not gate with": lambda s, x: (s.act(s.gate_proj(x)) + 1e-6) * s.up_proj(x),
    "Gating refuses": lambda s, x: s.act(s.gate_proj(x).clamp(1, -1)) * s.up_proj(x),
    "one of our activations": lambda s, x: s.down(s.act(s.gate_proj(x)).tanh() * s.up_proj(x)),
    "works in place while": writing_meanwhile,
    "calls tensor": lambda s, x: s.act(s.gate_proj(x)) * torch.tensor(s.up_proj(x)),
    "a value from inside": reusing_the_gate,
    "between": odd_gate,
    "between modules": gate_twice,
}


@pytest.mark.parametrize("reason", UNPROVABLE)
def test_what_cannot_be_proved_is_left_alone_with_the_reason(reason):
    module = module_with(UNPROVABLE[reason])
    report, _ = check(module)
    assert re.search(reason, report.skipped[""])
    assert "forward" not in vars(module)


def test_a_decorated_forward_is_left_alone():
    assert "" in fa.fuse(module_with(torch.no_grad()(usual))).skipped


@pytest.mark.parametrize(
    "act, name",
    [(F.gelu, "gelu"), (torch.tanh, "tanh"), (lambda x: x * x.sigmoid(), "silu")]
    + [(fa.Activation("softplus"), "softplus"), (nn.GELU("tanh"), "gelu_tanh")]
    + [(nn.ELU(), None), (nn.ReLU6(), None), (nn.PReLU(), None), (nn.SiLU(True), "silu")]
    + [(lambda x: F.relu(x) - F.relu(x - 1e9), None), (nn.Identity(), None)],
)
def test_an_activation_is_known_by_what_it_computes(act, name):
    report, specs = check(module_with(usual, act=act))
    assert report.fused == ([""] if name else [])
    assert {spec.activation for spec in specs} == ({name} if name else set())


def test_each_of_transformers_activations():
    ours = {"silu": "silu", "swish": "silu", "relu2": "squared_relu", "gelu_python": "gelu"}
    ours |= {name: name for name in ("gelu", "leaky_relu", "quick_gelu", "relu", "sigmoid", "tanh")}
    tanh_forms = "fast", "new", "pytorch_tanh", "python_tanh", "accurate"
    ours |= {f"gelu_{form}": "gelu_tanh" for form in tanh_forms}
    for name in [*ours, "gelu_10", "laplace", "linear", "mish", "relu6"]:
        report, specs = check(transformers.activations.ACT2FN[name])
        is_exact = name in ours and name != "gelu_fast"  # That has ten digits, and this is float64.
        assert [spec.activation for spec in specs] == ([ours[name]] if is_exact else []), name
        assert ("" in report.skipped) == (name not in ours)


@stops_fusing
def test_later_changes_are_followed():
    module, x = module_with(interleaved), 3 * randn(5, 4, dtype=torch.float64)
    fa.fuse(module)
    for limit in 0.5, 2, torch.ones((), device=DEVICE), 0.1:
        module.limit = limit
        with our_calls() as specs:
            torch.testing.assert_close(module(x), interleaved(module, x))
        assert [spec.options.gate_high for spec in specs] == [
            math.inf if torch.is_tensor(limit) else limit
        ] * len(specs)
        assert specs or torch.is_tensor(limit)
    type(module).forward = usual
    torch.testing.assert_close(module(x), usual(module, x))


def test_an_attribute_may_be_a_member_of_an_enum():
    limit = enum.IntEnum("Kind", {"LOW": 2}).LOW  # We have an enum of that name too.
    report, (spec,) = check(module_with(interleaved, limit=limit))
    assert report.fused == [""] and spec.options.gate_high == 2


def test_projections_are_called_in_their_order_and_by_keyword_too():
    module, order = module_with(up_first), []
    for name in "gate_proj", "up_proj":
        getattr(module, name).register_forward_hook(lambda *_, name=name: order.append(name))
    fa.fuse(module)
    with our_calls() as specs:
        module(x=randn(2, 4, dtype=torch.float64))
    assert order == ["up_proj", "gate_proj"] and specs


def test_inputs_that_only_torch_takes_still_work():
    relu = nn.ReLU()
    fa.fuse(relu)
    assert relu(torch.tensor([-1, 2])).tolist() == [0, 2]
    assert relu(torch.tensor([-1.0, 2]).to_sparse()).to_dense().tolist() == [0, 2]
    assert relu(torch.nested.as_nested_tensor(torch.ones(2, 3), layout=torch.jagged)).is_nested


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_compiled_lazy_and_meta_modules_do_not_disturb_it():
    scripted = nn.Linear(4, 4)
    if HAS_JIT:
        scripted = torch.jit.script(nn.Sequential(scripted, nn.SiLU()))
    model = nn.Sequential(scripted, torch.compile(nn.Tanh(), backend="eager"), nn.LazyLinear(4))
    model.append(nn.GELU())
    assert fa.fuse(model).fused == ["1._orig_mod", "3"]
    assert model(torch.ones(2, 4)).shape == (2, 4)
    with torch.device("meta"):
        module = nn.Sequential(nn.Linear(4, 4), transformers.activations.ACT2FN["gelu_fast"])
        assert fa.fuse(module).fused == ["1"]
        assert module(torch.ones(2, 4)).is_meta


def test_the_first_call_may_be_an_export():
    module, x = module_with(interleaved, limit=0.123), randn(3, 4, dtype=torch.float64)
    module.forward = MethodType(fa.layers.GatedMLP.forward, module)
    exported = torch.export.export(module, (x,)).module()
    torch.testing.assert_close(exported(x), interleaved(module, x))
    assert type(module(x).grad_fn).__name__ == "FusedBackward"


def test_a_fused_module_can_be_freed():
    module = module_with(usual, act=transformers.activations.ACT2FN["gelu_python"])
    check(module)
    references = [weakref.ref(module), weakref.ref(module.act)]
    del module
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_the_report_groups_layers():
    blocks = [nn.Sequential(module_with(usual), nn.Mish()) for _ in range(3)]
    model = nn.ModuleDict({"layers": nn.ModuleList(blocks), "head": nn.Tanh()})
    assert str(fa.fuse(model)).splitlines() == [
        "4 fused, 3 skipped",
        "  fused   layers.*.* (3): gated silu with all the projections; keeps gate and up",
        "  fused   head: tanh; keeps its output, since torch's own runs when a gradient is needed",
        "  skipped layers.*.* (3): its forward calls mish",
    ]


def test_bad_arguments():
    with pytest.raises(TypeError, match="model must be an nn.Module, got dict"):
        fa.fuse({})
    with pytest.raises(TypeError, match="cache_quantized_input must be True or False, got 'fp8'"):
        fa.fuse(nn.SiLU(), cache_quantized_input="fp8")


def test_the_switch_of_the_kernels_package_applies(monkeypatch):
    module = nn.SiLU()
    monkeypatch.setenv("DISABLE_KERNEL_MAPPING", "1")
    report = fa.fuse(module)
    assert not report.fused and "DISABLE_KERNEL_MAPPING" in report.skipped[""]
    assert "forward" not in vars(module)
    monkeypatch.setenv("DISABLE_KERNEL_MAPPING", "0")
    assert fa.fuse(module).fused == [""]


class PerLayer(int):
    def __getitem__(self, layer):
        return int(self)

    def __iter__(self):
        return iter([0])


class AnyConfig:
    """Answers for whatever setting a class asks for."""

    _experts_implementation = "grouped_mm"

    def __getattr__(self, name):
        rules = {
            "__|quantiz": AttributeError(name),
            "_config$": self,
            "sparsity_pattern|limits": [0.0],
            "multipliers": [0.5, 2.0],
            "ffn_act_fn": {"name": "silu"},
            "act": "silu",
            "bias|^use_|^enable|adjust": False,
            "drop": 0.0,
            "limit|alpha|scale|eps|clip|mult": 0.5,
            "num_|^n_": 2,
        }
        answer = next((value for key, value in rules.items() if re.search(key, name)), PerLayer(8))
        if isinstance(answer, AttributeError):
            raise answer
        return answer


def gated_classes():
    """Experts with a gate, and each feed-forward class whose `forward` multiplies by one."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for block in re.split(r"\n(?=class )", path.read_text("utf-8"))[1:]:
            name = re.match(r"class (\w+)", block)[1]
            forward = re.search(r"    def forward.*?(?=\n    def |\n\S|$)", block, re.DOTALL)
            if not forward:
                continue
            if name.endswith("Experts"):
                gated = "self.gate_up_proj =" in block
            else:
                feed_forward = re.search("(MLP|Mlp|FeedForward|FFN|GatedActDense|ExpertGLU)$", name)
                operands = re.search(r"gate|chunk|w3|hidden_linear|\[\.\.\., 0", forward[0])
                gated = feed_forward and operands and " * " in forward[0]
            if gated:
                yield f"transformers.models.{path.parent.name}.{path.stem}", name


def instance(module, name):
    kind, config = getattr(importlib.import_module(module), name), AnyConfig()
    arguments = {
        key: config if key == "config" else 0 if key == "layer_idx" else getattr(config, key)
        for key, parameter in inspect.signature(kind).parameters.items()
        if re.search("layer_idx|block", key) or parameter.default is parameter.empty
    }
    built = kind(**arguments).to(DEVICE)
    for parameter in built.parameters():
        nn.init.normal_(parameter)
    return built


def width(module):
    return next((m.in_features for m in module.modules() if isinstance(m, nn.Linear)), 8)


def assert_experts_run_whole_with_equal_results(module):
    index, weights = randn(6, 2).argsort(), randn(6, 2).softmax(1)
    # A class with only one implementation has neither of these attributes.
    x = randn(6, module.gate_up_proj.shape[1 if getattr(module, "is_transposed", False) else 2])
    choices, config = (index, weights), getattr(module, "config", AnyConfig())
    if not hasattr(module, "_apply_gate"):  # It takes a block of rows for each expert.
        x, choices = randn(2 * module.num_experts, module.hidden_size), ()
    for config._experts_implementation in "eager", "grouped_mm":
        assert "all the experts'" in fa.explain(module).details[""], type(module)
        actual = step(lambda x: module(x, *choices), x)
        fa.unfuse(module)
        assert_same(actual, step(lambda x: module(x, *choices), x))
        fa.fuse(module)


def test_every_gated_class_of_transformers_is_fused_with_equal_results_or_skipped():
    counts = Counter()
    for path, name in gated_classes():
        module = instance(path, name)
        experts = name.endswith("Experts")
        method = "_apply_gate" if hasattr(module, "_apply_gate") else "forward"
        original, report = getattr(module, method), fa.fuse(module)
        fused = "" in report.fused
        assert fused != ("" in report.skipped), name
        if fused and not (experts and method == "forward"):
            x = randn(2, 3, 16 if experts else width(module))
            with our_calls() as specs:
                actual = step(getattr(module, method), x)
            assert specs, name
            assert_same(actual, step(original, x))
        if is_whole := "all the experts'" in report.details.get("", ""):
            assert_experts_run_whole_with_equal_results(module)
        counts[("experts whole" if is_whole else "experts") if experts else "MLPs", fused] += 1
    assert counts["MLPs", False] <= 12 < counts["MLPs", True]
    assert counts["experts whole", True] > 40
    page, version = (ROOT / "docs/fusing.md").read_text("utf-8"), transformers.__version__
    columns = [("MLPs", True), ("MLPs", False), ("experts whole", True)]
    cells = [str(counts[column]) for column in [*columns, ("experts", True), ("experts", False)]]
    assert f"| {version} |" not in page or f"| {version} | {' | '.join(cells)} |" in page, cells
