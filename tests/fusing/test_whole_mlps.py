"""Which modules get the whole-MLP operation, and `keep`."""

import copy
import functools
import importlib.util
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from models import assert_same, build, our_calls, results, transformers
from support import DEVICE, bytes_of, compiled, exhaustive, fa, randn, stops_fusing, tensors_kept
from twins import MLP, WIDTH, assert_alike, example, step, twins, wide_tensors, with_forward

SIZES = {"hidden_size": 4, "intermediate_size": WIDTH, "num_attention_heads": 2}
SEQ2SEQ = {"d_model": 4, "encoder_ffn_dim": WIDTH, "decoder_ffn_dim": WIDTH, "dropout": 0.1}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
# The model, the class, its configuration, and the wide tensors that it keeps fused.
CLASSES = {
    "Llama": ("llama", "LlamaMLP", "LlamaConfig", SIZES | {"mlp_bias": True}, 2),
    "Phi-3": ("phi3", "Phi3MLP", "Phi3Config", SIZES, 2),
    "SigLIP": ("siglip", "SiglipMLP", "SiglipVisionConfig", SIZES, 1),
    "CLIP": ("clip", "CLIPMLP", "CLIPVisionConfig", SIZES, 1),
    "GPT-2": ("gpt2", "GPT2MLP", "GPT2Config", {"n_embd": 4, "n_head": 2}, 1),
    "BERT": ("bert", "BertLayer", "BertConfig", SIZES, 1),
    "ViT": ("vit", "ViTLayer", "ViTConfig", SIZES, 1),
    "Whisper": ("whisper", "WhisperEncoderLayer", "WhisperConfig", SEQ2SEQ, 1),
    "Whisper's decoder": ("whisper", "WhisperDecoderLayer", "WhisperConfig", SEQ2SEQ, 1),
    "BART": ("bart", "BartEncoderLayer", "BartConfig", SEQ2SEQ, 1),
    "OPT": ("opt", "OPTDecoderLayer", "OPTConfig", SIZES | {"ffn_dim": WIDTH}, 1),
}


class Layer(nn.Module):
    """Gives a layer the mask that it wants."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        masked = "attention_mask" in inspect.signature(type(self.inner).forward).parameters
        return self.inner(x, attention_mask=None) if masked else self.inner(x)


def built(name):
    model, kind, config, settings, _ = CLASSES[name]
    kind = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), kind)
    config = getattr(transformers, config)(**settings, attn_implementation="eager")
    inner = kind(WIDTH, config) if name == "GPT-2" else kind(config)
    for parameter in inner.parameters():
        nn.init.normal_(parameter, std=0.5)
    return Layer(inner).to(DEVICE, torch.float64)


def wide(module, x):
    """Unlike `wide_tensors`, this leaves out what the rest of a layer keeps."""
    with tensors_kept() as kept:
        module(x.requires_grad_())
    tensors = [t for t in kept if t.numel() in (x[..., 0].numel() * WIDTH * n for n in (1, 2))]
    return bytes_of(tensors) / (x[..., 0].nbytes * WIDTH)


@pytest.mark.parametrize("name", CLASSES)
def test_transformers_mlps_run_as_one_operation(name):
    x, (fused, plain) = example(1, 7, 4), twins(built(name))
    if name == "ViT" and not hasattr(plain.inner, "mlp"):
        pytest.skip("this release of transformers splits ViT's MLP over two modules")
    report = fa.explain(fused)
    assert len(report.fused) == 1 and not report.skipped
    assert "with all the projections" in report.details[report.fused[0]]
    for training in True, False:
        assert_alike(fused.train(training), plain.train(training), x)
    assert wide(fused, x) == CLASSES[name][-1]
    assert set(fa.fuse(fused, keep="input").details.values()) == {
        report.details[report.fused[0]].partition(";")[0] + "; keeps only its input"
    }
    assert_alike(fused, plain, x)
    assert wide(fused, x) == 0
    fa.unfuse(fused)
    assert wide(fused, x) == wide(plain, x) and fa.explain(fused).fused == []


@pytest.mark.parametrize("name", [exhaustive("GPT-2"), "BERT", "Whisper's decoder"])
def test_they_compile_and_survive_copies(name):
    x, (fused, plain) = example(1, 7, 4), twins(built(name).eval())
    options = {"attention_mask": None} if "Whisper" in name else {}
    function = compiled(fused.inner, backend="aot_eager")
    actual = step(fused, x, functools.partial(function, **options))
    torch.testing.assert_close(actual, step(plain, x))
    assert wide(functools.partial(function, **options), x) == 1
    for twin, kept in (
        (copy.deepcopy(fused), 1),
        (pickle.loads(pickle.dumps(fused)), wide(plain, x)),
    ):
        assert_alike(twin, plain, x)
        assert wide(twin, x) == kept


@stops_fusing
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "name, path",
    [
        ("BERT", "intermediate"),
        ("BERT", "output"),
        ("BERT", "output.dense"),
        ("BERT", "intermediate.intermediate_act_fn"),
        ("GPT-2", "c_fc"),
        ("GPT-2", "c_proj"),
        ("Whisper", "fc1"),
        ("Whisper", "activation_fn"),
    ],
)
def test_a_hook_on_any_part_still_runs(name, path, when):
    fused, plain = twins(built(name))
    for model in fused, plain:
        model.inner.get_submodule(path).register_forward_hook(lambda *call: 2 * call[-1])
    if when == "before":
        fa.unfuse(fused)
        fa.fuse(fused)
    assert_alike(fused, plain, example(1, 7, 4))


def test_an_excluded_part_of_bert_is_called():
    model = built("BERT")
    details = fa.fuse(model, exclude=["*.output.dense"]).details
    assert list(details) == ["inner"] and "with the projection before it" in details["inner"]


def test_a_patched_or_unusual_conv1d_runs_its_own_code(monkeypatch):
    x, (fused, plain) = example(1, 7, 4), twins(built("GPT-2"))
    monkeypatch.setattr(F, "linear", None)  # Conv1D does not call it.
    assert_alike(fused, plain, x)
    monkeypatch.undo()
    conv1d = type(plain.inner.c_fc)
    forward = conv1d.forward
    monkeypatch.setattr(conv1d, "forward", lambda self, x: forward(self, x) * 3)
    with pytest.warns(UserWarning, match="stopped fusing"):
        assert_alike(fused, plain, x)


def calls_counted(forward):
    @functools.wraps(forward)
    def wrapper(self, *args, **kwargs):
        self.calls += 1
        return forward(self, *args, **kwargs)

    return wrapper


class Inline(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(4, WIDTH), nn.GELU(), nn.Linear(WIDTH, 4)
        self.gate = nn.Sigmoid()

    @calls_counted
    def forward(self, x, shift=1.0, *, scale=2.0):
        for _ in range(2):
            x = x + shift
        hidden = self.fc1(x)
        hidden = self.act(hidden)
        hidden = self.fc2(hidden)
        return self.gate(hidden) * scale + x


def test_an_inline_mlp_keeps_its_methods_decorators_and_defaults():
    fused, plain = twins(Inline().to(DEVICE, torch.float64))
    assert fa.explain(fused).fused == ["", "gate"] and wide(fused, example()) == 1
    x = example()
    for args, kwargs in [((), {}), ((3,), {}), ((), {"scale": 5, "shift": 0})]:
        torch.testing.assert_close(fused(x, *args, **kwargs), plain(x, *args, **kwargs))
    assert fused.calls == 4 and inspect.signature(fused.forward) == inspect.signature(plain.forward)
    with pytest.raises(RuntimeError) as error:
        fused(example(3, 5))
    assert any(entry.path.name == "test_whole_mlps.py" for entry in error.traceback[1:])


def test_an_inline_mlp_follows_a_new_method(monkeypatch):
    fused, x = twins(Inline().to(DEVICE, torch.float64))[0], example()
    monkeypatch.setattr(Inline, "forward", lambda self, x, shift=0: -x)
    assert torch.equal(fused(x), -x) and "" not in fa.explain(fused).fused


SOURCE = """
from torch import nn
class Layer(nn.Module):
    __scale = 1
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)
    def forward(self, x, other):
        x = self.fc2(self.act(self.fc1(x)))
        return x * 2
"""


@pytest.mark.parametrize(
    "imported, edited, fused",
    [
        ("x * 2", "x * 2", [""]),
        ("x * 2", "x * 3", ["act"]),
        ("x * 2", "x * (", ["act"]),
        ("x * self.__scale", "x * self.__scale", ["act"]),
        ("super().cpu() and x", "super().cpu() and x", ["act"]),
    ],
)
def test_only_source_that_is_known_to_be_running_is_used(tmp_path, imported, edited, fused):
    (path := tmp_path / "layer.py").write_text(SOURCE.replace("x * 2", imported))
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("layer", path))
    module.__loader__.exec_module(module)
    path.write_text(SOURCE.replace("x * 2", edited))
    layer, x = module.Layer(), torch.randn(3, 4)
    expected = layer(x, None)
    assert fa.fuse(layer).fused == fused
    torch.testing.assert_close(layer(x, None), expected)


def test_other_activations_of_a_module_stay_fused():
    def forward(self, x):
        return self.last(self.down_proj(self.act_fn(self.up_proj(x))))

    assert fa.fuse(with_forward(forward, MLP, last=nn.GELU())).fused == ["act_fn", "last"]


def test_a_projection_waits_only_if_its_input_cannot_change():
    def doubling(module, inputs):
        inputs[0].mul_(2)

    def forward(self, x):
        gate = self.gate_proj(x)
        self.side(x)
        return self.down_proj(self.act_fn(gate) * self.up_proj(x))

    module = with_forward(forward, MLP, side=nn.Identity()).requires_grad_(False)
    module.side.register_forward_pre_hook(doubling)
    assert_alike(*twins(module))


@pytest.mark.parametrize("keep", ["projections", "input"])
def test_the_caller_may_write_the_input_wherever_it_could_before(keep):
    def residual(module, x):
        hidden = x.transpose(0, 1) if module.up_proj.weight.requires_grad else x
        return hidden.add_(module(hidden))

    for trained in True, False:
        x, modules = example(2, 3, 4), twins(MLP().requires_grad_(trained), keep=keep)
        torch.testing.assert_close(*(step(m, x, functools.partial(residual, m)) for m in modules))


def test_where_the_product_is_kept_the_projections_still_run_fused(backend):
    for keep, kept in ("projections", 3), ("input", 3), ("fp8", 1.25):
        fused, plain = twins(MLP(), keep=keep)
        for module in fused, plain:
            module.down_proj.register_forward_hook(lambda *_: None)
        assert "before it; keeps gate and up" in fa.explain(fused).details[""]
        assert wide_tensors(fused) == pytest.approx(kept, abs=0.02)
        if keep != "fp8":
            assert_alike(fused, plain)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("keep", ["projections", "input"])
def test_a_nested_input_is_left_to_torch(keep):
    x = torch.nested.as_nested_tensor([example(), example(2, 4)])
    torch.testing.assert_close(*(module(x).unbind() for module in twins(MLP(), keep=keep)))


def test_t5_decodes_through_the_whole_operation():
    model = build("t5-gated").eval()
    expected = results(model)
    details = set(fa.fuse(model).details.values())
    with our_calls() as specs:
        assert_same(results(model), expected)
    assert len(specs) == 4 and all("with all the projections" in text for text in details)
    with torch.autocast(DEVICE, torch.float16):
        mlp, x = model.encoder.block[0].layer[-1].DenseReluDense, randn(3, 16)
        assert mlp(x).dtype is type(mlp).forward(mlp, x).dtype


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"keep": "nothing"}, ValueError, "keep must be one of 'projections', 'fp8', 'input'"),
        ({"keep": True}, TypeError, "keep must be one of .* got True"),
        ({"keep": "input", "cache_quantized_input": True}, ValueError, "but keep is 'input'"),
    ],
)
def test_a_bad_keep_changes_nothing(options, error, message):
    mlp = MLP()
    with pytest.raises(error, match=message):
        fa.fuse(mlp, **options)
    assert fa.explain(mlp).fused == []
    assert "FP8" in fa.fuse(mlp, keep="fp8", cache_quantized_input=True).details[""]
