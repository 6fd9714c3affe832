"""MLPs that are written as a list of layers, and those whose layers subclass `nn.Linear`."""

import copy
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kinds import with_lora
from support import DEVICE, compiled, exhaustive, fa, one_warning
from twins import MLP, WIDTH, assert_alike, example, step, twins, wide_tensors, with_forward


def up(factor=1):
    return nn.Linear(4, factor * WIDTH)


def down():
    return nn.Linear(WIDTH, 4)


def listed(*layers):
    return nn.Sequential(*layers).to(DEVICE, torch.float64)


class GEGLU(nn.Module):
    def forward(self, x):
        x, gate = x.chunk(2, dim=-1)
        return x * F.gelu(gate)


def through_a_module_list(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


def named_layers():
    return [OrderedDict(c_fc=up(), gelu=nn.GELU("tanh"), c_proj=down())]


# For each, its layers and how many wide tensors it keeps in eval.
WHOLE = {
    "gelu": (lambda: [up(), nn.GELU(), down()], 1),
    "named": (named_layers, 1),
    "in place": (lambda: [up(), nn.SiLU(inplace=True), down()], 1),
    "ours": (lambda: [up(), fa.Activation("squared_relu"), down()], 1),
    "relu and dropout": (lambda: [up(), nn.ReLU(), nn.Dropout(0.5), down()], 1),
    "norm and dropouts": (
        lambda: [nn.LayerNorm(4), up(), nn.GELU(), nn.Dropout(0.2), down(), nn.Dropout(0.3)],
        1,
    ),
    "gated": (lambda: [up(2), GEGLU(), down()], 2),
    "nested": (lambda: [nn.Sequential(up(), nn.GELU(), nn.Dropout(0.2)), down()], 1),
}


def assert_whole(fused, plain, kept):
    for training in True, False:
        assert_alike(fused.train(training), plain.train(training))
    report = fa.explain(fused)
    assert report.fused == [""] and not report.skipped
    assert "with all the projections" in report.details[""]
    assert int(wide_tensors(fused)) == kept <= wide_tensors(plain)  # A norm keeps a narrow one.


@pytest.mark.parametrize("kind", WHOLE)
def test_a_sequential_runs_whole(backend, kind):
    layers, kept = WHOLE[kind]
    assert_whole(*twins(listed(*layers()).eval()), kept)


def test_a_loop_over_a_module_list_runs_whole():
    module = with_forward(through_a_module_list, layers=nn.ModuleList([up(), nn.GELU(), down()]))
    assert_whole(*twins(module.to(DEVICE, torch.float64)), 1)


def feed_forward(activation, **options):
    if activation.startswith(("gelu", "geglu")):  # In 0.41 these branch on the device.
        pytest.importorskip("diffusers", "0.43")
    attention = pytest.importorskip("diffusers.models.attention")
    module = attention.FeedForward(4, inner_dim=WIDTH, activation_fn=activation, **options)
    return module.to(DEVICE, torch.float64)


@pytest.mark.parametrize(
    "activation, kept",
    [("geglu", 2), ("swiglu", 2), ("gelu", 1), ("gelu-approximate", 1)]
    + [("geglu-approximate", 1), ("linear-silu", 1)],
)
def test_diffusers_feed_forward_runs_whole(backend, activation, kept):
    assert_whole(*twins(feed_forward(activation, dropout=0.1, final_dropout=True)), kept)


@pytest.mark.parametrize("is_added_later", [False, True])
def test_lora_on_a_list(backend, is_added_later):
    module = feed_forward("geglu")
    if is_added_later:
        fa.fuse(module)
    fused = with_lora(module, targets=["net.0.proj", "net.2"])
    plain = copy.deepcopy(fused)
    fa.unfuse(plain)
    if not is_added_later:
        fa.fuse(fused)
    assert_alike(fused, plain)
    assert fa.explain(fused).details == {
        "": "gated gelu with all the projections and their LoRA; keeps gate and up"
    }


@pytest.mark.parametrize("kind", ["norm and dropouts", exhaustive("geglu")])
def test_a_list_compiles_whole(kind):
    module = listed(*WHOLE[kind][0]()) if kind in WHOLE else feed_forward(kind)
    (fused, plain), x = twins(module.eval()), example()
    call = compiled(fused, backend="aot_eager")
    torch.testing.assert_close(step(fused, x, call), step(plain, x))
    assert wide_tensors(call) < wide_tensors(plain)


def test_keep_applies_to_a_list():
    assert wide_tensors(twins(listed(up(), nn.GELU(), down()), keep="input")[0]) == 0


@pytest.mark.parametrize(
    "layers, paths",
    [
        (lambda: [up(), nn.GELU()], ["1"]),
        (lambda: [nn.SiLU(), up()], ["0"]),
        (lambda: [up(), nn.GELU(), down(), nn.GELU(), up()], ["1", "3"]),
        (lambda: [up(2), GEGLU(), down(), up(2), GEGLU(), down()], ["1", "4"]),
        (lambda: [nn.LayerNorm(4), nn.GELU(), nn.LayerNorm(4)], ["1"]),
        (lambda: [*[nn.LayerNorm(4) for _ in range(5)], up(), nn.GELU(), down()], ["6"]),
        (lambda: [MLP(), listed(up(), nn.GELU(), down()), MLP()], ["0", "1", "2"]),
    ],
)
def test_in_any_other_list_the_parts_are_fused_one_by_one(layers, paths):
    fused, plain = twins(listed(*layers()))
    assert fa.explain(fused).fused == paths and not fa.explain(fused).skipped
    assert_alike(fused, plain)


CHANGES = {
    "append": lambda m: m.append(nn.Softmax(-1)),
    "insert": lambda m: m.insert(0, nn.Softmax(-1)),
    "replace": lambda m: m.__setitem__(1, nn.SiLU()),
    "delete": lambda m: m.__delitem__(3),
    "hook": lambda m: m[0].register_forward_hook(lambda _, x, y: -y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_list_is_followed(change):
    fused, plain = twins(listed(up(), nn.GELU(), down(), nn.Softmin(0)))
    assert_alike(fused, plain)
    for module in fused, plain:
        CHANGES[change](module)
    assert_alike(fused, plain)
    assert fa.explain(fused).fused == [""]


def test_a_list_that_is_no_longer_one_mlp_says_so():
    fused, plain = twins(listed(up(), nn.GELU(), down()))
    with one_warning("stopped fusing a Sequential.*more than one activation"):
        assert_alike(fused.append(nn.SiLU()), plain.append(nn.SiLU()))


def test_a_list_with_an_order_of_its_own_is_left_alone():
    class Reversed(nn.Sequential):
        def __iter__(self):
            return reversed([*super().__iter__()])

    fused, plain = twins(Reversed(down(), nn.GELU(), up()).to(DEVICE, torch.float64))
    assert fa.explain(fused).fused == ["1"]
    assert_alike(fused, plain)


def test_a_loop_may_not_test_a_childs_result_for_none():
    def forward(self, x):
        last = x
        for layer in self.layers:
            x = last if x is None else x
            x, last = layer(x), x
        return x

    silent = with_forward(lambda self, x: None, weight=nn.Parameter(torch.ones(1)))
    layers = nn.ModuleList([up(), nn.GELU(), down(), silent, nn.Identity()])
    fused, plain = twins(with_forward(forward, layers=layers).to(DEVICE, torch.float64))
    assert fa.explain(fused).fused == ["layers.1"]
    assert_alike(fused, plain)


def test_an_excluded_layer_deep_in_a_list_is_called():
    fused = feed_forward("swiglu")
    plain, report = copy.deepcopy(fused), fa.fuse(fused, exclude=["net.2"])
    assert (report.fused, report.skipped) == (["net.0"], {"": "a part of it is excluded"})
    assert_alike(fused, plain)


def nano_gpt_mlp(forward):
    kind = type("CastedLinear", (nn.Linear,), {"forward": forward})
    return with_forward(
        lambda self, x: self.proj(F.relu(self.fc(x)).square()),
        fc=kind(4, WIDTH, bias=False),
        proj=kind(WIDTH, 4, bias=False),
    ).to(DEVICE)


def assert_alike_on_wider_inputs(fused, plain):
    """The weights are float32, so their gradients are rounded to that."""
    x = example()
    torch.testing.assert_close(step(fused, x), step(plain, x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.linear(x, self.weight.to(x.dtype)),
        lambda self, x: F.linear(x, self.weight.type_as(x)),
        lambda self, x: F.linear(x, self.weight.to(dtype=x.dtype), self.bias),
    ],
)
def test_layers_that_cast_their_weight_run_whole(backend, forward):
    fused, plain = twins(nano_gpt_mlp(forward))
    assert_alike_on_wider_inputs(fused, plain)
    assert fa.explain(fused).details[""].startswith("squared_relu with all the projections")
    assert wide_tensors(fused) < wide_tensors(plain)

    def penalty(module):
        x = torch.ones(3, 4, dtype=torch.float64, device=DEVICE, requires_grad=True)
        (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*module.parameters()])

    torch.testing.assert_close(penalty(fused), penalty(plain))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.linear(x.to(self.weight.dtype), self.weight).to(x.dtype),
        lambda self, x: nn.Linear.forward(self, x.float()).double(),
        lambda self, x: x @ self.weight.double().T,
        lambda self, x: F.linear(x, self.weight.double() * self.weight.sign()),
    ],
)
def test_between_other_subclasses_the_activation_is_fused(forward):
    fused, plain = twins(nano_gpt_mlp(forward))
    assert_alike_on_wider_inputs(fused, plain)
    assert fa.explain(fused).details[""].startswith("squared_relu; keeps")


def test_where_there_is_nothing_to_gain_the_report_names_the_subclass():
    module = nano_gpt_mlp(lambda self, x: x @ self.weight.T)
    type(module).forward = lambda self, x: self.proj(F.relu(self.fc(x)))
    assert "fc is CastedLinear, which has its own forward" in fa.fuse(module).skipped[""]
