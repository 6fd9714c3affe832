"""Small transformers models, and how to tell that our code ran in them."""

import contextlib
import sys

import pytest
import torch

from support import DEVICE, bytes_of, private, randn, tensors_kept

transformers = pytest.importorskip("transformers")

DECODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
EXPERTS = {**DECODER, "num_local_experts": 3, "num_experts_per_tok": 2}
NEMOTRON_H = {**DECODER, "layers_block_type": ["moe", "attention"], "num_experts_per_tok": 2}
NEMOTRON_H |= {"n_routed_experts": 3, "moe_intermediate_size": 24}
NEMOTRON_H |= {"moe_shared_expert_intermediate_size": 24, "use_cache": False}
T5 = {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 2, "num_heads": 2}
T5["decoder_start_token_id"] = 0
CONFIGS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "qwen2": ("Qwen2ForCausalLM", DECODER),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "mistral": ("MistralForCausalLM", DECODER),
    "gemma": ("GemmaForCausalLM", DECODER),
    "gemma2": ("Gemma2ForCausalLM", DECODER),
    "phi3": ("Phi3ForCausalLM", DECODER),
    "mixtral": ("MixtralForCausalLM", EXPERTS),
    "gpt-oss": ("GptOssForCausalLM", {**EXPERTS, "swiglu_limit": 0.5}),
    "nemotron-h": ("NemotronHForCausalLM", NEMOTRON_H),
    "llama4": (
        "Llama4ForCausalLM",
        {**EXPERTS, "num_experts_per_tok": 1, "intermediate_size_mlp": 24},
    ),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "bert": ("BertForMaskedLM", DECODER),
    "t5": ("T5ForConditionalGeneration", T5),
    "t5-gated": ("T5ForConditionalGeneration", {**T5, "feed_forward_proj": "gated-gelu"}),
}


def build(kind, dtype=torch.float32, **changes):
    """Equal weights on every call, large enough for the activations to matter."""
    name, settings = CONFIGS[kind]
    architecture = getattr(transformers, name)
    tokens = {"vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = architecture(architecture.config_class(**{**tokens, **settings, **changes}))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(DEVICE, dtype)


def results(model, length=5):
    """The logits, and the gradients if it is training. Dropout draws the same numbers each time."""
    torch.manual_seed(1)
    tokens = torch.randint(3, 32, (2, length), device=DEVICE)
    model.zero_grad()
    with torch.set_grad_enabled(model.training):
        out = model(input_ids=tokens, labels=tokens)
    if model.training:
        out.loss.backward()
    return [out.logits.detach()] + [p.grad for p in model.parameters() if p.grad is not None]


def assert_same(actual, expected):
    """To float32's rounding, measured by each tensor's largest element."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item() + 1e-6
        )


def wide_tensors_kept(mlp, dtype=torch.bfloat16):
    x = randn(64, 16, dtype=dtype).requires_grad_()
    with tensors_kept() as kept:
        mlp(x)
    return (bytes_of([*kept, x, *mlp.parameters()]) - bytes_of([x, *mlp.parameters()])) / (
        64 * 256 * dtype.itemsize
    )


@contextlib.contextmanager
def our_calls():
    """Lists the `Spec` of each call of the package, or None for a lone LoRA layer."""
    specs, passes = [], private("_mlp.function").Passes.run.__code__
    activate = private("_runtime.operation").Operation.plan.__code__

    def spy(frame, event, _):
        """Bound routes hold on to our methods, so a patch of those would miss calls."""
        if event != "call":
            return
        if frame.f_code is passes:
            activation = frame.f_locals["self"].plan.settings.activation
            specs.append(activation and activation.spec)
        elif frame.f_code is activate and not frame.f_locals["self"].is_composite:
            specs.append(frame.f_locals["request"])

    sys.setprofile(spy)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # The spy sees only this thread.
            yield specs
    finally:
        sys.setprofile(None)


def assert_ran_and_same(model, expected, calls=2):
    with our_calls() as specs:
        assert_same(results(model), expected)
    assert len(specs) >= calls
    return set(specs)
