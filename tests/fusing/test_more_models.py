"""MLPs that branch, drop out, work in place or call functions, and DeepSpeed's ZeRO-3."""

import gc
import importlib
import importlib.util
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kinds import PROJECTIONS, with_lora
from models import transformers
from support import DEVICE, compiled, fa, in_fresh_process, tensors_kept
from twins import MLP, WIDTH, assert_alike, example, step, twins, wide_tensors, with_forward

SIZES = {"hidden_size": 4, "intermediate_size": WIDTH, "num_attention_heads": 1}
T5 = {"d_model": 4, "d_ff": WIDTH, "feed_forward_proj": "gated-gelu"}
# Each has its folder in transformers, its class, and that of its configuration with the settings.
CLASSES = [
    ("t5", "T5DenseGatedActDense", "T5Config", T5),
    ("mt5", "MT5DenseGatedActDense", "MT5Config", T5),
    ("umt5", "UMT5DenseGatedActDense", "UMT5Config", T5),
    ("udop", "UdopDenseGatedActDense", "UdopConfig", T5),
    ("longt5", "LongT5DenseGatedActDense", "LongT5Config", T5),
    ("falcon_h1", "FalconH1MLP", "FalconH1Config", {"mlp_multipliers": [0.5, 3.0]}),
    ("seed_oss", "SeedOssMLP", "SeedOssConfig", {}),
    ("modernbert", "ModernBertMLP", "ModernBertConfig", {}),
    ("gemma3n", "Gemma3nTextMLP", "Gemma3nTextConfig", {}),
]


def built(folder, name, config, settings):
    config = getattr(transformers, config)(**settings)
    for key, value in SIZES.items() if settings is not T5 else ():
        setattr(config, key, [value] * 35 if (folder, value) == ("gemma3n", WIDTH) else value)
    kind = getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), name)
    return (kind(config, 34) if folder == "gemma3n" else kind(config)).to(DEVICE, torch.float64)


def check(module, kept_in_eval):
    fused, plain = twins(module)
    assert fa.explain(fused).fused and not fa.explain(fused).skipped
    for training in True, False:
        assert_alike(fused.train(training), plain.train(training))
    assert wide_tensors(fused) == kept_in_eval < wide_tensors(plain)
    return fused, plain


@pytest.mark.parametrize("arguments", CLASSES, ids=lambda arguments: arguments[1])
def test_transformers_mlps(backend, arguments):
    check(built(*arguments), 2)


def test_t5_follows_its_dtypes_also_when_compiled():
    fused, plain = twins(built(*CLASSES[0]).eval())
    x = example()
    for dtype in torch.float64, torch.float32, torch.float64:
        fused.wo.to(dtype), plain.wo.to(dtype)
        for call in fused, compiled(fused, backend="aot_eager"):
            torch.testing.assert_close(step(fused, x, call), step(plain, x), rtol=1e-5, atol=1e-5)


def test_dropout_of_0_costs_nothing():
    assert wide_tensors(twins(built(*CLASSES[0][:3], T5 | {"dropout_rate": 0.0}))[0].train()) == 2


def glu_mlp(self, x):
    """The form of timm's GluMlp."""
    x1, x2 = self.fc1(x).chunk(2, dim=self.chunk_dim)
    x = x1 * self.act(x2) if self.gate_last else self.act(x1) * x2
    return self.drop2(self.fc2(self.norm(self.drop1(x))))


def swiglu(self, x):
    """The form of timm's SwiGLU."""
    x_gate, x = self.gate_proj(x), self.up_proj(x)
    x = self.act(x_gate) * x
    return self.drop2(self.fc2(self.norm(self.drop1(x))))


FORMS = {
    "GluMlp": (glu_mlp, {"act": nn.Sigmoid(), "gate_last": True}, 2),
    "SwiGLUPacked": (glu_mlp, {"act": nn.SiLU(), "gate_last": False}, 2),
    "SwiGLU": (swiglu, {"act": nn.SiLU()}, 2),
    "in place": (swiglu, {"act": nn.SiLU(inplace=True)}, 2),
    "a function": (swiglu, {"act": F.gelu}, 2),
    "squared relu": (lambda s, x: s.fc2(F.relu(s.up_proj(x)).square()), {}, 1),
    "a unary function": (lambda s, x: s.fc2(s.drop1(s.act(s.up_proj(x)))), {"act": F.gelu}, 1),
}


@pytest.mark.parametrize("kind", FORMS)
def test_other_forms(backend, kind):
    forward, attributes, kept = FORMS[kind]
    layers = {"fc1": nn.Linear(4, 2 * WIDTH), "fc2": nn.Linear(WIDTH, 4), "norm": nn.Identity()}
    layers |= {"drop1": nn.Dropout(0.2), "drop2": nn.Dropout(0.3), "chunk_dim": -1}
    module = with_forward(forward, MLP, **layers, **attributes).to(DEVICE, torch.float64)
    fused, plain = twins(module)
    assert fa.explain(fused).fused == [""]
    for training in True, False:
        assert_alike(fused.train(training), plain.train(training))
    assert wide_tensors(fused) == kept


def test_an_in_place_activation_is_left_where_a_hook_would_see_it():
    fused, plain = twins(MLP(nn.SiLU(inplace=True)))
    seen = []
    for mlp in fused, plain:
        mlp.gate_proj.register_forward_hook(lambda *call: seen.append(call[-1]))
    x = example()
    with pytest.warns(UserWarning, match="works in place"):
        torch.testing.assert_close(fused(x), plain(x))
    torch.testing.assert_close(*seen)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
@in_fresh_process(ranks=2, CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
def test_deepspeed_zero_3():
    import deepspeed

    torch.set_num_threads(1)
    rank, store = int(os.environ["RANK"]), f"file://{os.environ['SHARED']}/store"
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    # Without this, DeepSpeed compiles an optional extension for shared memory, which takes minutes.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    gc.freeze()  # DeepSpeed collects garbage many times on starting, which this makes quick.
    config = {"train_micro_batch_size_per_gpu": 5}
    config["zero_optimization"] = {"stage": 3, "stage3_param_persistence_threshold": 0}

    def train(fusing, leaf, partitioned_at_birth, adapted=False):
        torch.manual_seed(0)
        with deepspeed.zero.Init(
            config_dict_or_path=config, enabled=partitioned_at_birth, dtype=torch.float32
        ):
            model = nn.Sequential(nn.Linear(4, 4), MLP(), MLP()).float()
        if adapted:
            with_lora(model, targets=["0", *PROJECTIONS])
        if leaf:
            deepspeed.utils.set_z3_leaf_modules(model, [MLP, *[type(model[0])] * adapted])
        if fusing == "before":
            fa.fuse(model)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        if fusing == "after":
            fa.fuse(model)
        torch.manual_seed(rank)
        losses = []
        for _ in range(4):
            # DeepSpeed fails on a leaf module whose input needs no gradient, fused or not.
            loss = engine(torch.randn(5, 4, requires_grad=True)).square().mean()
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
        with tensors_kept() as kept:
            engine(torch.randn(5, 4))
        wide = len({x.data_ptr() for x in kept if x.shape == (5, WIDTH)}) / 2
        paths = ["0"] * (adapted and leaf) + ["1", "2"]
        assert fa.explain(model).fused == (paths if fusing else [])
        return losses, wide

    for partitioned_at_birth in False, True:
        expected, wide = train(None, False, partitioned_at_birth)
        assert wide == 4 and expected[-1] != expected[0]
        for fusing, leaf in ("before", False), ("after", False), ("before", True):
            losses, wide = train(fusing, leaf, partitioned_at_birth)
            assert losses == pytest.approx(expected, rel=1e-4) and wide == (2 if leaf else 3)

    assert F.linear.__module__.startswith("deepspeed")  # That patch outlasts `zero.Init`.
    expected, _ = train(None, False, False, adapted=True)
    for leaf in False, True:
        losses, wide = train("before", leaf, False, adapted=True)
        assert losses == pytest.approx(expected, rel=1e-4) and wide == (2 if leaf else 3)
