"""`fuse` on experts with peft's LoRA, and on experts that bitsandbytes has stored in 4 bits."""

import contextlib
import copy
import pickle
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from kinds import built, with_expert_lora
from models import assert_same, build, results
from reference import relative_error
from support import (
    DEVICE,
    ON_GPU,
    assert_identical,
    bytes_of,
    compiled,
    exhaustive,
    fa,
    forget_plans,
    private,
    randn,
    tensors_kept,
    torch_is_exhaustive,
    triton_is_exhaustive,
    value_and_grads,
)

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:fused-activations")
KINDS = ["mixtral", "gpt-oss", "nemotron-h", "llama4"]
LOW_RANK = "in low rank, within the experts' operation"


def small(kind, **changes):
    layers = {} if kind == "nemotron-h" else {"num_hidden_layers": 1}
    return build(kind, **layers, **changes)


def twins(kind="mixtral", **options):
    """An unfused model and a fused one."""
    plain, fused = (with_expert_lora(small(kind), **options) for _ in range(2))
    fa.fuse(fused)
    return plain, fused


def wrappers(model):
    return {path: m for path, m in model.named_modules() if hasattr(m, "parameter_name")}


@contextlib.contextmanager
def merges():
    """Lists the parameters that peft adds its adapters to, other than in a trial."""
    names, register = [], nn.utils.parametrize.register_parametrization

    def spy(module, name, *args, **kwargs):
        names.extend([name] * (name != "weight"))
        return register(module, name, *args, **kwargs)

    with mock.patch.object(nn.utils.parametrize, "register_parametrization", spy):
        yield names


def assert_same_in_low_rank(model, expected):
    with merges() as merged:
        assert_same(results(model), expected)
    assert not merged


@pytest.mark.parametrize(
    "kind, first",
    [("mixtral", "fuse"), *[(kind, "peft") for kind in KINDS]]
    + [exhaustive(kind, "fuse") for kind in KINDS[1:]],
)
@triton_is_exhaustive
def test_no_merged_weight_and_no_full_gradient_exists(backend, kind, first):
    forget_plans()  # A pass that is already recorded would not call `backward`.
    expected, model = results(with_expert_lora(small(kind))), small(kind)
    if first == "fuse":
        fa.fuse(model)
    model = with_expert_lora(model)
    if first == "peft":
        fa.fuse(model)
    passes, report = private("_experts.passes").ExpertsPasses, fa.explain(model)
    with mock.patch.object(passes, "backward", autospec=True, side_effect=passes.backward) as spy:
        assert_same_in_low_rank(model, expected)
    assert spy.called and not any(any(call.args[1].needs[3:5]) for call in spy.call_args_list)
    assert (
        fa.explain(model).details.items() >= {p: report.details[p] for p in wrappers(model)}.items()
    )
    assert all(report.details[path].endswith(LOW_RANK) for path in wrappers(model))
    assert len(wrappers(model)) == 2 and not report.skipped
    with mock.patch.object(private("_fusing.peers.trials"), "run") as trial:
        assert_same_in_low_rank(model, expected)
    assert not trial.called


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_that_was_trained_fused_merges_and_saves_as_in_peft(kind, tmp_path):
    """There are three experts, and the rank is two."""
    plain, fused = twins(kind)
    for model in plain, fused:
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
        for _ in range(3):
            results(model)
            optimizer.step()
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)
    trained = results(fused.eval())
    fused.save_pretrained(tmp_path)
    assert_same(results(peft.PeftModel.from_pretrained(small(kind), tmp_path).eval()), trained)
    assert_same(results(fused.merge_and_unload()), trained)


@pytest.mark.parametrize("targets", [["up_proj"], ["down_proj"]], ids=str)
@pytest.mark.parametrize("frozen", ["nothing", "lora_A", "lora_B"])
def test_one_projection_or_one_factor_alone(backend, targets, frozen):
    plain, fused = twins(targets=targets, r=9, use_rslora=True)
    for path, parameter in [*plain.named_parameters(), *fused.named_parameters()]:
        parameter.requires_grad &= frozen not in path
    assert_same_in_low_rank(fused, results(plain))


def test_the_experts_may_be_trained_beside_their_adapters(backend):
    plain, fused = (model.requires_grad_() for model in twins("nemotron-h"))
    expected = results(plain)[0], {name: p.grad for name, p in plain.named_parameters()}
    with merges() as merged:  # peft's own call reorders the experts' parameters.
        actual = results(fused)[0], {name: p.grad for name, p in fused.named_parameters()}
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert not merged


def both(model):
    model.base_model.set_adapter(["default", "other"])


SWITCHES = {
    "another": lambda model: model.set_adapter("other"),
    "both": both,
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "rescaled": lambda model: [each.set_scale("default", 0.3) for each in wrappers(model).values()],
    "one disabled": lambda model: [*wrappers(model).values()][0].enable_adapters(False),
}


@pytest.mark.parametrize("kind", ["mixtral", exhaustive("gpt-oss"), exhaustive("llama4")])
@pytest.mark.parametrize("switch", SWITCHES)
@triton_is_exhaustive
def test_pefts_switches(backend, kind, switch):
    plain, fused = twins(kind)
    for model in plain, fused:
        results(model)
        with_expert_lora(model, "other", r=5, lora_alpha=2).get_input_embeddings().requires_grad_()
        SWITCHES[switch](model)
    assert_same_in_low_rank(fused, results(plain))


def test_a_disabled_adapter_that_is_merged_is_unmerged():
    plain, fused = twins()
    for model in plain, fused:
        model.eval().merge_adapter()
        model.base_model.disable_adapter_layers()
    assert_same(results(fused), results(plain))
    assert not any(each.merged for each in wrappers(fused).values())


def doubling(module):
    module.register_forward_hook(lambda module, inputs, output: 2 * output)


def halved_factors(wrapper):
    def factors(self, name):
        left, right, scaling = peft.tuners.lora.ParamWrapper.get_delta_factors(self, name)
        return left, right, scaling / 2

    def weight(self, name):
        return peft.tuners.lora.ParamWrapper.get_delta_weight(self, name) / 2

    methods = {"get_delta_factors": factors, "get_delta_weight": weight}
    wrapper.__class__ = type("Halved", (type(wrapper),), methods)


OBSTACLES = {
    "a module inside it has hooks": lambda outer: doubling(outer.get_base_layer()),
    "inside it has hooks": lambda outer: doubling(outer.base_layer),
    "computes something else": halved_factors,
    "its _activate_lora has been replaced": lambda outer: setattr(
        outer, "_activate_lora", lambda names: contextlib.nullcontext()
    ),
    "its scaling is not a number": lambda outer: outer.scaling.update(default=torch.tensor(2.0)),
    "cannot be fused whole": lambda outer: doubling(outer.get_base_layer().act_fn),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_we_do_not_know_runs_pefts_own_code(reason):
    plain, fused = twins()
    results(fused)
    for model in plain, fused:
        path, outer = next(iter(wrappers(model).items()))
        OBSTACLES[reason](outer)
    warnings.filterwarnings("ignore", "fused-activations has stopped")
    assert_same(results(fused), results(plain))
    assert reason in fa.explain(fused).skipped[path]


def test_lora_on_a_bias_is_pefts_own():
    plain, fused = twins("gpt-oss", targets=["up_proj", "down_proj_bias"])
    with merges() as merged:
        actual = results(fused)
    assert_same(actual, results(plain))
    assert "down_proj_bias" in merged
    assert "not the weight of several experts" in [*fa.explain(fused).skipped.values()][0]


def inputs_of_experts(tokens=6, dtype=torch.float32):
    torch.manual_seed(2)
    x, weights = randn(tokens, 16, dtype=dtype), randn(tokens, 2, dtype=dtype)
    return x.requires_grad_(), randn(tokens, 3).topk(2).indices, weights.requires_grad_()


def step(module, call=None, inputs=None, loss=torch.sin):
    x, index, weights = inputs or inputs_of_experts()
    out = (module if call is None else call)(x, index, weights)
    sources = [x, weights, *[p for p in module.parameters() if p.requires_grad]]
    return [out, *torch.autograd.grad(loss(out).sum(), sources)]


@pytest.mark.parametrize("keep", ["projections", "input", exhaustive("fp8")])
@torch_is_exhaustive
def test_checkpointing_compiling_and_second_derivatives(backend, short_tiles, keep):
    plain, fused = (built("mixtral grouped_mm LoRA") for _ in range(2))
    plain.get_base_layer().config._experts_implementation = "eager"
    fa.fuse(fused, keep=keep)

    def second(module):
        x, index, weights = inputs_of_experts()
        sources = [x, weights, *[p for p in module.parameters() if p.requires_grad]]
        grads = torch.autograd.grad(
            module(x, index, weights).sin().sum(), sources, create_graph=True
        )
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), sources)

    expected, seconds = step(plain), second(plain)
    with merges() as merged:
        usual = step(fused)
        assert max(map(relative_error, usual, expected)) < (2**-4 if keep == "fp8" else 1e-5)
        assert_same(step(fused, lambda *t: checkpoint(fused, *t, use_reentrant=False)), usual)
        if keep != "fp8":
            assert_same(second(fused), seconds)
    assert not merged
    if keep == "projections":
        assert_same(step(fused, compiled(fused, dynamic=True)), expected)


def selectively(module, *inputs):
    context = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint(module, *inputs, use_reentrant=False, context_fn=context)


def offloaded(module, *inputs):
    with torch.autograd.graph.save_on_cpu():
        return module(*inputs)


@pytest.mark.parametrize("way", [selectively, offloaded])
@pytest.mark.parametrize("has_4_bits", [False, True])
def test_other_ways_of_saving(backend, way, has_4_bits):
    model = with_expert_lora(in_4_bits(small("mixtral"), decoded=not has_4_bits))
    fused = next(iter(wrappers(model).values()))
    fa.fuse(fused)
    with merges() as merged:
        expected = step(fused)
        assert_same(step(fused, partial(way, fused)), expected)
    assert not merged


@pytest.mark.parametrize("change", ["a hook", "disabled"])
def test_a_checkpoint_recomputes_with_the_adapters_of_its_forward(change):
    fused = built("mixtral grouped_mm LoRA")
    expected = step(fused)
    fa.fuse(fused)

    def changed_before_backward(*inputs):
        out = checkpoint(fused, *inputs, use_reentrant=False)
        if change == "a hook":
            fused.base_layer.register_forward_hook(lambda *_: None)
        else:
            fused._disable_adapters = True
        return out

    assert_same(step(fused, changed_before_backward), expected)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_backward_raises_while_the_weights_hold_an_adapter_that_forward_added(is_checkpointed):
    fused = built("mixtral grouped_mm LoRA")
    expected = step(fused)
    fa.fuse(fused)

    def merging(is_undone, *inputs):
        out = checkpoint(fused, *inputs, use_reentrant=False) if is_checkpointed else fused(*inputs)
        fused.base_layer.merge()
        if is_undone:
            fused.base_layer.unmerge()
        return out

    assert_same(step(fused, partial(merging, True)), expected)
    with pytest.raises(RuntimeError, match="merged or unmerged since its forward"):
        step(fused, partial(merging, False))


@pytest.mark.parametrize("implementation", [exhaustive("eager"), "grouped_mm"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_float32_adapters_on_16_bit_experts(backend, implementation, autocasts):
    dtype = torch.bfloat16 if ON_GPU else torch.float16  # The interpreter truncates bfloat16.
    exact, plain, fused = (built("mixtral grouped_mm LoRA") for _ in range(3))
    for module in exact, plain, fused:
        module.get_base_layer().to(dtype).config._experts_implementation = implementation
    exact.float(), fa.fuse(fused)
    inputs = inputs_of_experts(300, dtype)
    loss = randn(300, 16, dtype=dtype).mul
    expected = step(exact, None, [x.float() if x.requires_grad else x for x in inputs], loss)
    with torch.autocast(DEVICE, dtype, enabled=autocasts):
        usual, actual = step(plain, None, inputs, loss), step(fused, None, inputs, loss)
    for ours, theirs, true in zip(actual, usual, expected):
        assert ours.dtype is theirs.dtype
        assert (ours - true).abs().mean() < 1.5 * (theirs - true).abs().mean()


def test_copies_pickles_and_unfuse():
    plain, fused = twins()
    expected, twin = results(plain), copy.deepcopy(fused)
    assert b"fused_activations" not in pickle.dumps(fused.base_model.model.model.layers[0].mlp)
    fa.unfuse(fused)
    assert [set(vars(m)) for m in fused.modules()] == [set(vars(m)) for m in plain.modules()]
    assert_identical(results(fused), expected)
    assert_same_in_low_rank(twin, expected)


@pytest.mark.parametrize("way", ["exclude", "unfuse"])
def test_experts_that_are_not_fused_get_no_fused_wrappers_later(way):
    model = small("mixtral")
    fa.fuse(model, exclude=["*.experts"] * (way == "exclude"))
    if way == "unfuse":
        fa.unfuse(model.model.layers[0].mlp.experts)
    model = with_expert_lora(model)
    results(model)
    assert not fa.explain(model).fused


def in_4_bits(model, decoded=False, **options):
    """With `decoded`, the experts get plain weights with the same values instead."""
    parametrize = pytest.importorskip("bitsandbytes.nn.parametrize")
    for module in [module for path, module in model.named_modules() if path.endswith(".experts")]:
        for name in sorted(name for name, weight in module.named_parameters() if weight.dim() == 3):
            holder = copy.deepcopy(module) if decoded else module
            parametrize.replace_parameter_4bit(holder, name, **options)
            if decoded:  # Registered anew, they get peft's wrappers in the same order.
                delattr(module, name)
                setattr(module, name, nn.Parameter(getattr(holder, name), requires_grad=False))
    return model


@pytest.mark.parametrize(
    "kind, options",
    [
        ("mixtral", {}),
        ("gpt-oss", {"compress_statistics": True}),
        exhaustive("nemotron-h", {"quant_type": "fp4", "blocksize": 128}),
        exhaustive("llama4", {"compress_statistics": True}),
    ],
    ids=KINDS,
)
@pytest.mark.parametrize("has_lora", [exhaustive(False), True], ids=["frozen", "LoRA"])
def test_experts_in_4_bits(backend, kind, options, has_lora):
    plain, fused = (in_4_bits(small(kind), decoded, **options) for decoded in (True, False))
    if has_lora:
        plain, fused = with_expert_lora(plain), with_expert_lora(fused)
    for model in plain, fused:
        model.get_input_embeddings().requires_grad_()
    names, report = [*fused.state_dict()], fa.fuse(fused)
    assert sum("experts' 4-bit projections" in text for text in report.details.values()) == 1
    expected = results(plain)
    with mock.patch("bitsandbytes.functional.dequantize_4bit", side_effect=AssertionError):
        for _ in range(2):
            assert_same_in_low_rank(fused, expected)
        fused.gradient_checkpointing_enable({"use_reentrant": False})
        assert_same_in_low_rank(fused, expected)
    assert_same_in_low_rank(fused.eval(), results(plain.eval()))
    assert [*fused.state_dict()] == names and not report.skipped


@pytest.mark.parametrize("keep", ["projections", exhaustive("input")])
def test_backward_keeps_no_decoded_experts(backend, short_tiles, keep):
    plain, fused = (
        with_expert_lora(in_4_bits(small("mixtral", intermediate_size=512), decoded))
        for decoded in (True, False)
    )
    plain, fused = (next(iter(wrappers(model).values())) for model in (plain, fused))
    fa.fuse(fused, keep=keep)
    inputs = inputs_of_experts()
    with tensors_kept() as kept:
        fused(*inputs)
    adapters = 4 * 3 * 8 * (2 * 16 + 3 * 512)  # Their copies are padded to rank 8.
    assert bytes_of(kept) < adapters + 4 * 12 * 1024 * (keep != "input") + 2000
    assert_same(step(fused), step(plain))


def test_a_parametrisation_after_the_decoder_is_applied():
    plain, fused = (in_4_bits(small("mixtral")) for _ in range(2))
    fa.fuse(fused)
    for model in plain, fused:
        experts = model.model.layers[0].mlp.experts
        nn.utils.parametrize.register_parametrization(experts, "down_proj", nn.Tanh(), unsafe=True)
    assert_same(results(fused), results(plain))


def test_4_bit_experts_compile():
    plain, fused = (in_4_bits(small("mixtral")).model.layers[0].mlp for _ in range(2))
    fa.fuse(fused)
    x = randn(2, 5, 16)
    torch.compiler.reset()
    actual = value_and_grads(torch.compile(fused, backend="aot_eager"), [x])
    assert_same(actual, value_and_grads(plain, [x]))
