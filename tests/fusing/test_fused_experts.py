"""`fuse` on transformers' experts."""

import copy
import os
import pickle
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from kinds import experts_of
from models import assert_same, build, our_calls, results, transformers
from reference import relative_error
from support import (
    DEVICE,
    LOOPBACK,
    assert_identical,
    bytes_of,
    compiled,
    exhaustive,
    fa,
    forget_plans,
    in_fresh_process,
    private,
    randn,
    tensors_kept,
    value_and_grads,
)

moe = pytest.importorskip("transformers.integrations.moe")
REGISTRY = moe.ALL_EXPERTS_FUNCTIONS
IMPLEMENTATIONS = ["eager", "grouped_mm", "batched_mm", *["auto"] * ("auto" in REGISTRY)]
WHOLE = "with all the experts' projections; keeps the packed projection"
both_kinds = pytest.mark.parametrize("kind", ["mixtral", "gpt-oss"])


@pytest.fixture
def whole_calls(monkeypatch):
    """Counts the calls that run as one operation."""
    module = private("_fusing.peers.experts")
    forget_plans()
    monkeypatch.setattr(module, "_run", spy := mock.Mock(wraps=module._run))
    yield spy
    forget_plans()


def step(experts, call=None, index=None, hidden=16):
    torch.manual_seed(0)
    x, weights = randn(6, hidden).requires_grad_(), randn(6, 2).requires_grad_()
    index = randn(6, 3).topk(2).indices if index is None else index
    out = (experts if call is None else call)(x, index, weights)
    sources = [x, weights, *(p for p in experts.parameters() if p.requires_grad)]
    return [out, *torch.autograd.grad(out.sin().sum(), sources, materialize_grads=True)]


@both_kinds
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_each_implementation_runs_as_one_operation(whole_calls, kind, implementation):
    model = build(kind, experts_implementation=implementation)
    expected, report = results(model), fa.fuse(model)
    assert report.fused == [f"model.layers.{i}.mlp.experts" for i in (0, 1)] and not report.skipped
    assert report.details[report.fused[0]].endswith(WHOLE)
    assert_same(results(model), expected)
    assert whole_calls.call_count == 2


@both_kinds
def test_wide_experts_are_tried_out_narrow_and_at_full_precision(kind):
    experts = experts_of(kind, "eager", hidden_size=72, intermediate_size=80)
    expected = step(experts, hidden=72)
    torch.set_float32_matmul_precision("medium")
    report = fa.fuse(experts)
    torch.set_float32_matmul_precision("highest")
    assert report.details[""].endswith(WHOLE) and torch.backends.mkldnn.enabled
    assert_same(step(experts, hidden=72), expected)


@pytest.mark.parametrize("keep, wide", [("projections", 2), ("fp8", 0.5), ("input", 0)])
def test_what_it_keeps(keep, wide):
    experts = experts_of(intermediate_size=256)
    fa.fuse(experts, keep=keep)
    inputs = [randn(6, 16).requires_grad_(), randn(6, 3).topk(2).indices, randn(6, 2)]
    with tensors_kept() as kept:
        experts(*inputs)
    own = [*inputs, *experts.parameters()]
    copies = bytes_of(inputs[::2])  # Those of x and the routing weights.
    assert wide <= (bytes_of(kept + own) - bytes_of(own) - copies) / (12 * 256 * 4) < wide + 0.02


@both_kinds
def test_expert_parallelisms_missing_experts(kind):
    experts, index = experts_of(kind), torch.tensor([[0, 3], [3, 3], [2, 1]] * 2, device=DEVICE)
    if hasattr(experts, "_is_expert_parallel"):
        experts._is_expert_parallel = True
    expected = step(experts, index=index)
    assert fa.fuse(experts).details[""].endswith(WHOLE)
    assert_same(step(experts, index=index), expected)


@pytest.mark.parametrize("first", ["fuse", exhaustive("parallelism")])
def test_a_trial_exchanges_no_tokens(first):
    pytest.importorskip("transformers.distributed.expert_parallel")
    on_a_mesh_of_one(first=first)


@in_fresh_process(CUDA_VISIBLE_DEVICES="")
def on_a_mesh_of_one(first):
    from transformers.distributed import expert_parallel

    torch.distributed.init_process_group(
        "gloo", f"file://{os.environ['SHARED']}/store", rank=0, world_size=1
    )
    mesh, model = torch.distributed.init_device_mesh("cpu", (1,)), build("mixtral")
    expected, paths = results(model)[0], [f"model.layers.{i}.mlp.experts" for i in (0, 1)]
    plan = {f"{p}.{name}": "grouped_gemm" for p in paths for name in ("gate_up_proj", "down_proj")}
    plan |= dict.fromkeys(paths, "ep_dispatch_experts")
    exchanges, exchange = [], expert_parallel.all_to_all_single

    def counting(*args, **kwargs):
        exchanges.append(threading.current_thread())
        assert exchanges[-1] is threading.main_thread()
        return exchange(*args, **kwargs)

    expert_parallel.all_to_all_single = counting
    if first == "fuse":
        fa.fuse(model)
    expert_parallel.apply_expert_parallelism(model, mesh, mesh, plan)
    if first == "parallelism":
        fa.fuse(model)
    assert fa.explain(model).fused == paths and not exchanges
    assert_same(results(model)[:1], [expected])
    assert all(text.endswith(WHOLE) for text in fa.explain(model).details.values())
    assert len(exchanges) == 2


@pytest.mark.parametrize(
    "kind, splits",
    [("mixtral", "experts"), exhaustive("gpt-oss", "experts"), exhaustive("mixtral", "widths")],
)
@in_fresh_process(ranks=2, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", **LOOPBACK)
def test_parallelism_from_pretrained_in_two_processes(kind, splits):
    rank, shared = os.environ["RANK"], os.environ["SHARED"]
    os.environ.update(LOCAL_RANK=rank, WORLD_SIZE="2")
    torch.distributed.init_process_group(
        "gloo", f"file://{shared}/store", rank=int(rank), world_size=2
    )
    whole = build(kind, num_local_experts=4, experts_implementation="grouped_mm")
    whole.save_pretrained(f"{shared}/model")
    torch.distributed.barrier()
    Config = transformers.distributed.DistributedConfig
    options = {"ep_size": 2, "tp_plan": {}} if hasattr(Config, "ep_size") else {}
    config = Config(tp_size=2, enable_expert_parallel=not options, **options)
    config = config if splits == "experts" else Config(tp_size=2)
    model = type(whole).from_pretrained(
        f"{shared}/model", distributed_config=config, experts_implementation="grouped_mm"
    )
    assert model.model.layers[0].mlp.experts.num_experts == (2 if splits == "experts" else 4)

    def both_modes():
        """At inference the ranks share the tokens, and in training they exchange them."""
        found = results(model.eval()) + results(model.train())
        return [x.to_local() if hasattr(x, "to_local") else x for x in found]

    expected, paths = both_modes(), [f"model.layers.{i}.mlp.experts" for i in (0, 1)]
    assert_same(expected[:1], results(whole.eval()))
    for _ in range(2):  # The second `fuse` must replace the first.
        report = fa.fuse(model)
        assert report.fused == paths and all(report.details[path].endswith(WHOLE) for path in paths)
        with our_calls() as specs:
            assert_same(both_modes(), expected)
        assert len(specs) == 4 and fa.explain(model).details == report.details
    fa.unfuse(model)
    with our_calls() as specs:
        assert_identical(both_modes(), expected)
    assert not specs and "has not been applied" in fa.explain(model).skipped[paths[0]]


def test_a_trial_reaches_nothing_of_the_real_module():
    calls, experts = [], with_feature(lambda self, y: self.finish(y))
    experts.finish = lambda y: calls.append("a function") or y
    forward = experts.forward
    experts.forward = lambda *inputs: calls.append("a wrapper") or forward(*inputs)
    with nn.modules.module.register_module_forward_hook(lambda *_: calls.append("a global hook")):
        fa.fuse(experts)
    fa.explain(experts)
    assert calls == []
    step(experts)
    assert calls == ["a wrapper", "a function"]


def test_a_trial_starts_no_other():
    inner, threads = with_feature(), []

    def through_another_module(self, y):
        threads.append(threading.active_count())
        inner.__class__ = type("Newer", (type(inner),), {"forward": lambda *call: halved(*call)})
        return y + 0 * step(inner)[0].sum().item()

    outer, before = with_feature(through_another_module), threading.active_count()
    fa.fuse(inner)
    assert "its forward" in fa.fuse(outer).skipped[""] and max(threads) <= before + 1


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("activation", ["relu2", exhaustive("relu"), exhaustive("gelu")])
def test_experts_without_a_gate(whole_calls, backend, implementation, activation):
    model = build("nemotron-h", experts_implementation=implementation, mlp_hidden_act=activation)
    expected, report = results(model), fa.fuse(model)
    details = report.details["model.layers.0.mixer.experts"]
    assert details.endswith("with all the experts' projections; keeps the up projection")
    assert not report.skipped and "gated" not in details
    assert_same(results(model), expected)
    assert whole_calls.call_count == 1


def test_llama_4s_experts_multiply_only_the_tokens_that_chose_them(backend, monkeypatch):
    model, sort, sorted_rows = build("llama4"), private("_experts.routing").SORT, []
    expected, report = results(model), fa.fuse(model)
    assert report.details["model.layers.0.feed_forward.experts"].endswith(WHOLE)
    assert not report.skipped
    assert_same(results(model), expected)

    def counting(settings, tensors, expression=sort.expression):
        routing = expression(settings, tensors)
        sorted_rows.append((len(routing[0]), routing[-1][-1].item()))
        return routing

    monkeypatch.setattr(sort, "expression", counting)
    forget_plans()
    with fa.use_backend("torch"):
        results(model.eval())
    forget_plans()
    assert sorted_rows == [(3 * 10, 10)] * 2


@pytest.mark.parametrize("shape", [(12, 16), (3, 4, 16), (0, 16), (10, 16)], ids=str)
@pytest.mark.parametrize("autocasts", [False, True])
def test_llama_4s_experts_on_any_input(shape, autocasts):
    experts, x = build("llama4").model.layers[0].feed_forward.experts, randn(*shape)
    plain = copy.deepcopy(experts)
    fa.fuse(experts)
    with torch.autocast(DEVICE, torch.float16, enabled=autocasts):
        try:
            expected = value_and_grads(plain, [x])
        except RuntimeError:
            with pytest.raises(RuntimeError, match="shape"):
                experts(x)
        else:
            for ours, theirs in zip(value_and_grads(experts, [x]), expected):
                assert ours.dtype is theirs.dtype and ours.shape == theirs.shape
                assert not x.numel() or relative_error(ours, theirs) < (2e-3 if autocasts else 1e-5)


def test_llama_4s_experts_are_left_alone_if_a_zero_row_has_a_gradient():
    model = build("llama4", hidden_act="sigmoid")
    expected, report = results(model), fa.fuse(model)
    assert "computes something else" in report.skipped["model.layers.0.feed_forward.experts"]
    assert_same(results(model), expected)


@pytest.mark.parametrize("kind", ["nemotron-h", "llama4"])
def test_experts_without_a_gates_method_compile_copy_and_unfuse(kind):
    model = build(kind)
    expected = results(model)
    block = next(m for m in model.modules() if hasattr(m, "experts"))
    x = randn(2, 5, 16)
    first = lambda f: value_and_grads(lambda x: tree_leaves(f(x))[0], [x])  # noqa: E731
    usual, names = first(block), [set(vars(module)) for module in model.modules()]
    fa.fuse(model)
    assert_same(first(compiled(lambda x: block(x))), usual)
    twin = copy.deepcopy(model)
    fa.unfuse(model)
    with our_calls() as specs:
        assert_same(results(model), expected)
    assert not specs and [set(vars(module)) for module in model.modules()] == names
    assert_same(results(twin), expected)
    assert any("all the experts'" in text for text in fa.explain(twin).details.values())


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_autocast_applies_where_it_did(implementation):
    experts = experts_of(implementation=implementation)
    exact = step(experts)[0]
    with torch.autocast(DEVICE, torch.bfloat16):
        usual = step(experts)[0]
        fa.fuse(experts)
        actual = step(experts)[0]
    assert actual.dtype is usual.dtype
    assert relative_error(actual, exact) < 1.5 * relative_error(usual, exact) + 1e-6


@both_kinds
def test_compile_and_checkpointing(kind):
    experts, graphs = experts_of(kind), []
    expected = step(experts)
    fa.fuse(experts)
    assert_same(step(experts, partial(checkpoint, experts, use_reentrant=False)), expected)
    assert_same(step(experts, compiled(experts, dynamic=True)), expected)
    step(experts, compiled(experts, backend=lambda graph, _: graphs.append(graph.code) or graph))
    assert '"experts"' in graphs[0]


def test_copies_pickles_and_unfuse(whole_calls):
    experts = experts_of()
    expected, names = step(experts), set(vars(experts))
    fa.fuse(experts)
    twin, restored = copy.deepcopy(experts), pickle.loads(pickle.dumps(experts))
    fa.unfuse(experts)
    for module in experts, restored, twin:
        assert not whole_calls.called
        assert_same(step(module), expected)
    assert whole_calls.called and set(vars(experts)) == set(vars(restored)) == names


def test_offloaded_experts(whole_calls):
    hooks, experts = pytest.importorskip("accelerate.hooks"), experts_of().requires_grad_(False)
    expected = step(experts)
    hooks.attach_align_device_hook(experts, execution_device=DEVICE, offload=True)
    fa.fuse(experts)
    for module in experts, copy.deepcopy(experts):
        assert_same(step(module), expected)
    fa.unfuse(experts)
    assert_same(step(experts), expected)
    assert whole_calls.call_count == 2


def halved(self, *inputs):
    return moe.batched_mm_experts_forward(self, *inputs) / 2


@pytest.mark.parametrize("name", ["custom", "grouped_mm"])
def test_other_implementations_are_left_alone(whole_calls, name):
    experts = experts_of()
    plain = copy.deepcopy(experts)
    fa.fuse(experts)
    with mock.patch.dict(REGISTRY._global_mapping, {name: halved}):
        experts.config._experts_implementation = plain.config._experts_implementation = name
        assert_same(step(experts), step(plain))
        assert "only the gate is fused, because" in fa.explain(experts).details[""]
    assert not whole_calls.called


Mixtral = transformers.models.mixtral.modeling_mixtral.MixtralExperts


def with_feature(after=lambda self, y: y, before=lambda self, x: x, **attributes):
    def forward(self, x, index, weights):
        return after(self, Mixtral.forward(self, before(self, x), index, weights))

    experts = experts_of(implementation="eager")
    experts.__class__ = type("Novel", (Mixtral,), {"forward": forward})
    for name, value in attributes.items():
        setattr(experts, name, value)
    return experts


FEATURES = {
    "a scale": lambda: with_feature(lambda self, y: y * 1.001),
    "a distant clamp": lambda: with_feature(before=lambda self, x: x.clamp(max=500)),
    "a detached input": lambda: with_feature(before=lambda self, x: x.detach()),
    "dropout": lambda: with_feature(lambda self, y: F.dropout(y, 0.1, self.training)),
    "a parameter that starts at 1": lambda: with_feature(
        lambda self, y: y * self.gain, gain=nn.Parameter(torch.ones((), device=DEVICE))
    ),
    "an optional buffer": lambda: with_feature(
        lambda self, y: y + getattr(self, "shift", 0),
        shift=nn.Buffer(torch.zeros((), device=DEVICE)),
    ),
    "a child": lambda: with_feature(lambda self, y: self.norm(y), norm=nn.Identity()),
    "a counter": lambda: with_feature(lambda self, y: setattr(self, "calls", 1) or y),
    "more experts than weights": lambda: with_feature(num_experts=4),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_that_we_do_not_know_is_noticed(whole_calls, feature):
    experts = FEATURES[feature]().train()
    expected, report = step(experts), fa.fuse(experts)
    assert report.skipped[""].startswith("its forward ") and report.fused == ["act_fn"]
    assert_same(step(experts), expected)
    assert not whole_calls.called


CHANGES = {
    "a setting": lambda experts: setattr(experts, "gain", 2.0),
    "the config": lambda experts: setattr(experts.config, "gain", 2.0),
    "the activation": lambda experts: setattr(experts, "act_fn", nn.Mish()),
    "a hook": lambda experts: experts.act_fn.register_forward_hook(lambda *args: 2 * args[-1]),
    "the gate": lambda experts: setattr(experts, "_apply_gate", lambda x: x[:, ::2]),
    "the class": lambda experts: setattr(type(experts), "forward", halved),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:fused-activations has stopped")
def test_a_later_change_is_noticed(whole_calls, change):
    after = lambda self, y: y * self.gain * getattr(self.config, "gain", 1)  # noqa: E731
    experts = with_feature(after, gain=1.0)
    plain = copy.deepcopy(experts)
    fa.fuse(experts)
    assert_same(step(experts), step(plain))
    for module in experts, plain:
        CHANGES[change](module)
    assert_same(step(experts), step(plain))
    assert whole_calls.call_count == 1 and WHOLE not in fa.explain(experts).details.get("", "")


def test_layers_share_their_trials_and_a_restless_setting_ends_them(monkeypatch):
    module = private("_fusing.peers.experts_trial")
    monkeypatch.setattr(module, "_try", trials := mock.Mock())
    first = with_feature(gain=0)
    trials.side_effect = lambda *arguments: arguments[-1].add("gain") or ""
    layers = nn.ModuleList([copy.deepcopy(first) for _ in range(20)])
    for number, layer in enumerate(layers):
        layer.layer_idx = number
    assert len(fa.fuse(layers).fused) == 20 and trials.call_count == 4
    for layers[0].gain in range(30):
        step(layers[0])
    assert trials.call_count == 4 * 16 and "keeps changing" in fa.explain(layers).skipped["0"]
