"""`layers` and `kernel_mapping`, through each way that people reach them."""

import pickle
from functools import partial
from unittest import mock

import kernels
import pytest
import torch
import torch.nn.functional as F
from kernels import Mode
from torch import nn

from models import assert_ran_and_same, assert_same, build, our_calls, results, transformers
from oracles import PLAIN
from reference import first_half
from support import DEVICE, ON_GPU, compiled, fa, public_names, randn, value_and_grads

REPO = "org/fused-activations"
FORMULAS = {
    "SiLU": F.silu,
    "Silu": F.silu,
    "GeLU": F.gelu,
    "Gelu": F.gelu,
    "GeluTanh": PLAIN["gelu_tanh"],
    "NewGELU": PLAIN["gelu_tanh"],
    "FastGELU": PLAIN["gelu_tanh"],
    "QuickGELU": PLAIN["quick_gelu"],
    "SiluAndMul": first_half(F.silu),
    "MulAndSilu": lambda x: first_half(F.silu)(x.roll(x.shape[-1] // 2, -1)),
    "GeluAndMul": first_half(F.gelu),
    "GeluTanhAndMul": first_half(PLAIN["gelu_tanh"]),
}
MODES = [
    base | extra for base in (Mode.TRAINING, Mode.INFERENCE) for extra in (base, Mode.TORCH_COMPILE)
]
HOOKS = {"llama": "GatedMLP", "gemma": "GatedMLP", "phi3": "PackedGatedMLP"}


def kernelize(model, mode=Mode.TRAINING, mapping=None):
    with kernels.use_kernel_mapping(mapping or fa.kernel_mapping(), inherit_mapping=False):
        return kernels.kernelize(model, mode=mode, device=DEVICE)


def with_mlp_hooks(model, name):
    """In a subclass, since a hook on transformers' own class would outlast the test."""
    hooked = type("Hooked", (type(model.model.layers[0].mlp),), {})
    kernels.replace_kernel_forward_from_hub(hooked, name)
    for layer in model.model.layers:
        layer.mlp.__class__ = hooked
    return model


def test_the_names_and_the_mapping():
    names = {*FORMULAS, "FatreluAndMul", "GatedMLP", "PackedGatedMLP"}
    assert public_names(fa.layers) == set(fa.layers.__all__) == names
    mapping = fa.kernel_mapping()
    assert set(mapping) == names
    for name, repositories in mapping.items():
        assert {"cpu", "cuda", "mps", "npu", "rocm", "xpu"} <= set(repositories)
        layer = getattr(fa.layers, name)
        assert {repository.load() for repository in repositories.values()} == {layer}
        assert layer.has_backward and layer.can_torch_compile


def test_compiling_adds_no_names_to_a_public_module(backend):
    """Dynamo stores constants among the globals of the function that it compiles."""

    def names():  # The first launch imports the kernels, which adds their folder to `fa`.
        return [set(vars(module)) - {"_kernels"} for module in (fa, fa.layers, fa.te)]

    before = names()
    mlp, x = build("llama").model.layers[0].mlp, randn(2, 16)
    compiled(fa.layers.GatedMLP.forward, backend="eager")(mlp, x)
    for function in fa.layers.SiLU().forward, fa.te.ClampedSwiGLU().forward, fa.silu:
        compiled(function, backend="eager")(x)
    assert names() == before


@pytest.mark.parametrize("name", FORMULAS)
def test_each_layer_alone_and_adopted(backend, name):
    hooked = type("Hooked", (nn.Module,), {"forward": lambda self, x: x})
    kernels.replace_kernel_forward_from_hub(hooked, name)
    adopter, x = kernelize(hooked()), randn(3, 8)
    for module in getattr(fa.layers, name)(), adopter:
        torch.testing.assert_close(*(value_and_grads(f, [x]) for f in (module, FORMULAS[name])))
    with pytest.raises(TypeError, match="x must be float16.* got torch.int64"):
        getattr(fa.layers, name)()(x.long())


def test_fatrelu_reads_its_modules_threshold_on_each_call(backend):
    hooked = type("Hooked", (nn.Module,), {"forward": lambda self, x: x})
    kernels.replace_kernel_forward_from_hub(hooked, "FatreluAndMul")
    adopter, x = kernelize(hooked()), randn(3, 8)
    with pytest.raises(TypeError, match="reads `threshold`, which Hooked lacks"):
        adopter(x)
    for adopter.threshold in 0.5, -0.25:
        formula = first_half(partial(PLAIN["fatrelu"], threshold=adopter.threshold))
        for module in adopter, fa.layers.FatreluAndMul(adopter.threshold):
            torch.testing.assert_close(*(value_and_grads(f, [x]) for f in (module, formula)))


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("kind", [*HOOKS, "gpt2", "bert"])
def test_kernelize_in_every_mode(kind, mode):
    model = build(kind).train(Mode.TRAINING in mode)
    expected = results(model)
    kernelize(with_mlp_hooks(model, HOOKS[kind]) if kind in HOOKS else model, mode)
    specs = assert_ran_and_same(model, expected)
    assert [spec.layout for spec in specs] == ["gate_first" if kind == "phi3" else None]
    if kind in HOOKS:
        mlp, x = model.model.layers[0].mlp, randn(2, 16)
        assert mlp(x).grad_fn.name() == "FusedBackward"
        if Mode.TORCH_COMPILE in mode:
            torch.testing.assert_close(compiled(mlp)(x), mlp(x))


@pytest.mark.parametrize("activation", ["gelu", "mish"])
def test_an_mlp_layer_computes_what_its_module_did(activation):
    model = build("llama", hidden_act=activation)
    expected = results(model)
    assert_same(results(kernelize(with_mlp_hooks(model, "GatedMLP"))), expected)


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_a_layer_takes_its_tensor_by_its_adopters_name_for_it(kind):
    def forward(self, hidden_states):
        return base.forward(self, hidden_states)

    mlp, x = build(kind).model.layers[0].mlp, randn(2, 16)
    base, expected = type(mlp), mlp(x)
    mlp.__class__ = type("Hooked", (base,), {"forward": forward, "kernel_layer_name": HOOKS[kind]})
    torch.testing.assert_close(kernelize(mlp)(hidden_states=x), expected)
    assert fa.explain(mlp).fused == [""]
    torch.testing.assert_close(fa.layers.SiluAndMul()(x=x), FORMULAS["SiluAndMul"](x))


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_an_mlp_layer_alone(kind):
    mlp, x = build(kind).model.layers[0].mlp, randn(2, 16)
    layer = getattr(fa.layers, HOOKS[kind])()
    for name, child in mlp.named_children():
        layer.add_module(name, child)
    with our_calls() as specs:
        torch.testing.assert_close(layer(x), mlp(x))
    assert specs


def test_a_kernelized_models_pickle_needs_nothing_of_ours():
    stored = pickle.dumps(kernelize(build("gpt2").eval()))
    assert fa.__name__.encode() not in stored
    assert_same(results(pickle.loads(stored)), results(build("gpt2").eval()))


@pytest.fixture
def no_hub():
    """kernels 0.16 asks the Hub for the version's revision, even under LOCAL_KERNELS."""
    if hasattr(kernels.LayerRepository, "_resolve_revision"):
        with mock.patch.object(kernels.LayerRepository, "_resolve_revision", lambda self: "v1"):
            yield
    else:
        yield


repository = partial(kernels.LayerRepository, REPO, version=1, trust_remote_code=True)


def test_through_a_layer_repository(no_hub):
    model = with_mlp_hooks(build("llama"), "GatedMLP")
    expected = results(model)
    kernelize(model, mapping={"GatedMLP": {DEVICE: repository(layer_name="GatedMLP")}})
    assert_ran_and_same(model, expected)


def test_through_use_kernels(tmp_path):
    """On the CPU, where transformers' own mapping has nothing to put in place of ours."""
    model, tokens = build("gpt2").cpu().eval(), torch.tensor([[3, 4, 5]])
    model.save_pretrained(tmp_path)
    with kernels.use_kernel_mapping(fa.kernel_mapping(), inherit_mapping=False):
        loaded = type(model).from_pretrained(tmp_path, use_kernels=True)
        for training in True, False:
            with our_calls() as specs:
                logits = loaded.train(training)(tokens).logits
            assert len(specs) == 2
    assert_same([logits], [model(tokens).logits])


def test_through_a_kernel_config(no_hub, tmp_path):
    """`KernelConfig` refuses the CPU, unless its list of devices can be extended."""
    if not ON_GPU and not hasattr(
        transformers.utils.kernel_config, "KERNELS_SUPPORTED_DEVICE_TYPES"
    ):
        pytest.skip("needs a GPU")
    build("gpt2").save_pretrained(tmp_path)
    entry = f"{REPO}:NewGELU", {"version": 1, "trust_remote_code": True}
    load = partial(transformers.GPT2LMHeadModel.from_pretrained, tmp_path, use_kernels=True)
    with (
        kernels.use_kernel_mapping({}, inherit_mapping=False),
        mock.patch.dict(
            vars(transformers.utils.kernel_config), KERNELS_SUPPORTED_DEVICE_TYPES=[DEVICE]
        ),
    ):
        model = load(kernel_config=transformers.KernelConfig({"NewGELU": entry}), device_map=DEVICE)
        assert_ran_and_same(model, results(build("gpt2").eval()))
        # A KernelConfig holds only for the mode that the model was in when it was given.
        model.train().set_use_kernels(True, transformers.KernelConfig({"NewGELU": entry}))
        assert_ran_and_same(model, results(build("gpt2")))
