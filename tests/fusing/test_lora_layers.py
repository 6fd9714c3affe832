"""LoRA layers outside an MLP, such as attention's, beside unfused twins with the same seeds."""

import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from adapted import (
    BASES,
    CHANGES,
    LAYOUTS,
    SWITCHES,
    assert_as_accurate,
    second_derivatives,
    varied_step,
    with_float32_adapters,
)
from kinds import lora_layers, with_lora
from models import assert_same, build, our_calls, results
from reference import relative_error
from support import (
    DEVICE,
    ON_GPU,
    assert_identical,
    bytes_of,
    compiled,
    fa,
    randn,
    tensors_kept,
    triton_only,
)
from twins import MLP, assert_alike, example, step, twins

peft = pytest.importorskip("peft")

WHOLE = "the layer and its LoRA; keeps its input"
BESIDE = "its LoRA, beside a call of the base layer; keeps its input"
ORIGINAL = "its last call ran the original forward"


def layer(inputs=4, outputs=6, dtype=torch.float64, bias=True, change=None, **options):
    """A module whose only child, at the path "0", is a LoRA layer."""
    module = nn.Sequential(nn.Linear(inputs, outputs, bias)).to(DEVICE, dtype)
    return with_lora(change(module) if change else module, targets=["0"], **options)


def details(module):
    return fa.explain(module).details["0"]


CONFIGS = {
    "plain": {},
    "no bias": {"bias": False},
    "an odd rank": {"r": 17, "use_rslora": True},
    "an adapter's bias": {"lora_bias": True},
    "dropout": {"lora_dropout": 0.4},
}


@pytest.mark.parametrize("config", CONFIGS)
def test_it_is_one_operation_with_pefts_results_and_masks(backend, config):
    fused, plain = twins(layer(**CONFIGS[config]))
    for shape in (2, 3, 4), (2, 3, 4), (5, 4), (4,):
        assert_alike(fused, plain, example(*shape))
        assert details(fused) == WHOLE
    assert_alike(fused.requires_grad_(), plain.requires_grad_())
    assert details(fused) == WHOLE


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_it_follows_every_switch(dropout):
    fused, plain = twins(with_lora(layer(lora_dropout=dropout), "other", ["0"], r=9))
    for name, switch in SWITCHES.items():
        switch(fused[0]), switch(plain[0])
        assert_alike(fused, plain)
        is_adapted = not (fused[0].disable_adapters or fused[0].merged)
        assert details(fused).startswith(WHOLE if is_adapted else ORIGINAL), name


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_does_anything_else_runs_its_own_code(change):
    fused, plain = twins(layer())
    for _ in range(3):  # By then a guard has taken the place of reading the layer.
        fused(example())
    for module in fused, plain:
        torch.manual_seed(0)
        CHANGES[change](module[0])
    assert_alike(fused, plain)
    # A hook on the layer itself runs around our operation.
    assert fa.explain(fused).fused == ["0"] * (change == "a hook")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dropout", [0, 0.4])
def test_any_layout_of_the_input(dropout, layout):
    x, modules = example(4, 60, 4), twins(layer(lora_dropout=dropout))
    torch.testing.assert_close(*[step(m, x, lambda x, m=m: m(LAYOUTS[layout](x))) for m in modules])


def test_bad_input_raises_pefts_own_error():
    modules = twins(layer())
    for x in example(5, 3), example().float(), example().long(), example()[0, 0], [1.0] * 4, None:
        errors = []
        for module in modules:
            with pytest.raises((RuntimeError, TypeError)) as error:
                module(x)
            errors.append((error.type, str(error.value)))
        assert errors[0] == errors[1]
    assert_alike(*modules, example(0, 4))


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_checkpointing_higher_derivatives_and_transforms(dropout):
    (fused, plain), x = twins(layer(lora_dropout=dropout)), example()
    for reentrant in False, True:

        def grads(module, reentrant=reentrant):
            torch.manual_seed(0)
            module.zero_grad()
            source = x.clone().requires_grad_()
            checkpoint(module, source, use_reentrant=reentrant).sin().sum().backward()
            return [source.grad, *(p.grad for p in module.parameters() if p.requires_grad)]

        torch.testing.assert_close(grads(fused), grads(plain))

    def jacobians(module):
        return [jacobian(module.eval())(x) for jacobian in (torch.func.jacrev, torch.func.jacfwd)]

    for derivatives in partial(second_derivatives, x=x), jacobians:
        torch.testing.assert_close(derivatives(fused), derivatives(plain))


@pytest.mark.parametrize("kind", ["a layer", "an MLP"])
def test_a_mode_that_watches_only_a_checkpoints_backward(kind):
    modules, x = twins(layer() if kind == "a layer" else with_lora(MLP())), example()

    def grads(module):
        out = checkpoint(module, source := x.clone().requires_grad_(), use_reentrant=False)
        with (
            mock.patch.object(torch.utils.flop_counter, "ModuleTracker"),
            FlopCounterMode(display=False),
        ):
            out.sin().sum().backward()
        return [source.grad, *(p.grad for p in module.parameters() if p.requires_grad)]

    torch.testing.assert_close(*map(grads, modules))


@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_float32_adapters_on_16_bit_weights_lose_no_accuracy(backend, dtype, autocast, dropout):
    tokens, width = (4500, 1024) if ON_GPU else (40, 72)
    module = with_float32_adapters(layer(width, width, dtype, r=16, lora_dropout=dropout))
    (fused, plain), x = twins(module), randn(tokens, width, dtype=dtype)
    exact = varied_step(copy.deepcopy(plain).float(), x.float())
    with torch.autocast(DEVICE, dtype, enabled=autocast):
        assert_as_accurate(varied_step(fused, x), varied_step(plain, x), exact)
    assert details(fused) == WHOLE


RAGGED = [((70, 200, 35), 3), ((19, 24, 600), 32), ((33, 40, 56), 40)]
RAGGED += [((5001, 1032, 4104), 16), ((1, 4096, 1024), 8), ((8200, 72, 64), 16)] * ON_GPU


@triton_only
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("dropout", [0, 0.2])
@pytest.mark.parametrize("sizes, rank", RAGGED)
def test_the_narrow_gemms_at_ragged_sizes(backend, launches, sizes, rank, dropout, checkpointed):
    dtype = torch.bfloat16 if ON_GPU else torch.float16  # The interpreter has no bfloat16 GEMM.
    (tokens, *widths), options = sizes, {"r": rank, "lora_dropout": dropout}
    fused, plain = twins(with_float32_adapters(layer(*widths, dtype, **options)))
    x, weights = randn(tokens, widths[0], dtype=dtype), randn(tokens, widths[1], dtype=dtype)

    def results(module, x):
        call = partial(checkpoint, module, use_reentrant=False) if checkpointed else module
        return step(module, x, lambda x: call(x) * weights / 64)

    exact = results(copy.deepcopy(plain).float(), x.float())
    with torch.autocast(DEVICE, dtype):
        for _ in range(2):  # The second is replayed.
            assert_as_accurate(results(fused, x), results(plain, x), exact)
    assert bool(launches["shrink_and_expand"]) == (rank <= 32 or dropout > 0)
    assert bool(launches["adapter_grads"]) == (tokens <= 8192)  # Those layers are narrow.


@triton_only
def test_one_small_adapter_is_read_in_place_and_gives_the_bits_of_its_copy(backend, launches):
    module = with_float32_adapters(layer(72, 40, torch.float16, r=8, lora_alpha=11))
    module, x = twins(module)[0], randn(30, 72, dtype=torch.float16)
    with torch.autocast(DEVICE, torch.float16):
        with torch.no_grad():
            outs = [module(x)]
        outs.append(checkpoint(module, x, use_reentrant=False))
        outs[-1].sum().backward()
        assert not launches["copy_blocks"]
        assert_identical(outs, [module(x)] * 2)
    assert launches.pop("copy_blocks")
    module(x.requires_grad_()).sum().backward()  # Here peft saves the matrices themselves.
    assert not launches["copy_blocks"]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_under_autocast_the_input_may_be_written_to_and_without_a_checkpoint_the_adapter(
    backend, checkpointed
):
    def grads(module):
        def residual(x):
            x = x * 1
            x += module(x)
            return x.sin()

        torch.manual_seed(0)
        x = randn(9, 16, dtype=torch.float16).requires_grad_()
        trained = [p for p in module.parameters() if p.requires_grad]
        with torch.autocast(DEVICE, torch.float16):
            out = checkpoint(residual, x, use_reentrant=False) if checkpointed else residual(x)
        for parameter in () if checkpointed else trained:
            parameter.detach().zero_()
        return torch.autograd.grad(out.sum(), [x, *trained])

    modules = twins(with_float32_adapters(layer(16, 16, torch.float16, r=8)))
    assert max(map(relative_error, *map(grads, modules))) < 2**-7


KEEPING = {
    "in one dtype": lambda: layer(64, 64, torch.bfloat16, r=8),
    "float32 adapters": lambda: with_float32_adapters(layer(64, 64, torch.bfloat16, r=8)),
    "dropout": lambda: layer(64, 64, torch.bfloat16, r=8, lora_dropout=0.1),
    "a frozen lora_A": lambda: layer(64, 64, torch.bfloat16, r=8),
}


@pytest.mark.parametrize("case", KEEPING)
def test_it_keeps_no_more_than_peft_and_lets_the_input_be_written_to_where_peft_does(case):
    module = KEEPING[case]()
    module[0].lora_A.requires_grad_(case != "a frozen lora_A")
    sizes, outcomes = [], []
    for each in twins(module):
        x = randn(100, 64, dtype=torch.bfloat16).requires_grad_() * 1
        with tensors_kept() as kept:
            each(x)
        sizes.append(bytes_of([t for t in [*kept, x] if t.shape[0] == 100]))
        x += each(x)
        try:
            x.sum().backward()
        except RuntimeError as error:
            outcomes.append("modified by an inplace operation" in str(error))
    assert sizes[0] <= sizes[1] and outcomes == [True, True] * (case == "in one dtype")


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("base", BASES)
@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
def test_a_base_that_must_be_called_has_the_adapter_beside_it(base, dropout):
    module = layer(64, 64, torch.float32, False, BASES[base], lora_dropout=dropout).train()
    x = randn(7, 64) / 8
    expected = step(module, x)
    # The first report assumes many tokens, on which a GPU decodes 4 bits.
    is_decoded = ON_GPU and base == "4 bits"
    assert fa.fuse(module).details["0"].startswith("the 4-bit layer" if is_decoded else BESIDE)
    # 8-bit layers round their input, and the gradient, to float16.
    assert max(map(relative_error, step(module, x), expected)) < (2e-3 if "8" in base else 1e-5)
    assert details(module).startswith(BESIDE)


def adapted_llama(**options):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(build("llama"), config).train()


def test_a_model_has_its_seven_projections_fused_and_the_report_lists_attentions():
    model = adapted_llama(lora_dropout=0.2)
    expected, report = results(model), fa.fuse(model, exclude=["*.1.self_attn.k_proj"])
    names = [f"self_attn.{name}_proj" for name in "qkvo"] + ["mlp"]
    paths = [f"base_model.model.model.layers.{i}.{name}" for i in (0, 1) for name in names]
    assert report.skipped == {paths.pop(6): "it is excluded"} and report.fused == paths
    with our_calls() as calls:
        assert_same(results(model), expected)
    assert len(calls) == len(paths)
    model.base_model.model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(results(model), expected)


def test_layers_that_come_after_fuse_or_have_dora_are_reported():
    model = build("llama")
    fa.fuse(model)
    config = peft.LoraConfig(target_modules=["q_proj"], layers_to_transform=[0])
    model = peft.get_peft_model(model, config)
    assert [*fa.explain(model).skipped.values()] == [
        "it could be fused, but `fuse` has not been applied to it"
    ]
    assert fa.fuse(layer(use_dora=True)).skipped == {"0": "it has DoRA or another variant of LoRA"}


def test_copies_pickles_compiling_and_unfusing():
    fused, plain = twins(layer())
    twin, loaded = copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))
    assert fa.explain(twin).fused == ["0"] and not fa.explain(loaded).fused
    for module in twin, plain:
        module[0].scale_layer(2)
    assert_alike(twin, plain)
    x = example()
    torch.testing.assert_close(step(twin, x, compiled(twin)), step(plain, x))
    fa.unfuse(twin)
    assert "forward" not in vars(twin[0]) and fused.state_dict().keys() == plain.state_dict().keys()


def test_mixed_batches_saving_and_merging_a_whole_model(tmp_path):
    model = adapted_llama().eval()
    tokens, names = torch.ones(2, 3, dtype=torch.long, device=DEVICE), ["default", "__base__"]
    expected = [model(tokens, adapter_names=names).logits, *[model(tokens).logits] * 2]
    fa.fuse(model)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(build("llama"), tmp_path)
    actual = [model(tokens, adapter_names=names).logits, loaded(tokens).logits]
    assert_same([*actual, model.merge_and_unload()(tokens).logits], expected)


def dispatched(model):
    accelerate = pytest.importorskip("accelerate")
    return accelerate.dispatch_model(model, {"": 0 if ON_GPU else "cpu"}, force_hooks=True)


@pytest.mark.parametrize("order", ["no LoRA", "hooks, LoRA, fuse", "LoRA, fuse, hooks"])
def test_the_hooks_of_a_device_map_leave_the_whole_operation(order):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = build("llama").train()
    steps = {"hooks": dispatched, "LoRA": partial(peft.inject_adapter_in_model, config)}
    for name in ("hooks, fuse" if order == "no LoRA" else order).split(", "):
        if name == "fuse":
            expected = results(model)
        steps.get(name, fa.fuse)(model)
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    for _ in range(3):
        assert_same(results(model), expected)
    report = fa.explain(model)
    assert len(report.fused) == (2 if order == "no LoRA" else 10) and not report.skipped
    assert all("all the projections" in text or text == WHOLE for text in report.details.values())

    # Once a hook has work to do, its layer is called, and the report names the hook.
    for projection in attention.q_proj, mlp.up_proj:
        getattr(projection, "base_layer", projection)._hf_hook.no_grad = True
    actual, texts = results(model), fa.explain(model).details.values()
    assert sum("has accelerate's hook" in text for text in texts) == 1 + bool(lora_layers(model))
    fa.unfuse(model)
    assert_same(actual, results(model))
