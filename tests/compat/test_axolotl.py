"""The plugin, named from a YAML file as docs/trainers.md shows. It needs Axolotl's environment."""

import importlib.util
import json
import re
import subprocess

import pytest
import torch

from project import save_small_checkpoint
from support import CHECKPOINT, ROOT, fa, output_of_python

needs_axolotl = pytest.mark.skipif(not importlib.util.find_spec("axolotl"), reason="needs Axolotl")

JOB = f"""
base_model: {CHECKPOINT}
adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true
sequence_len: 256
micro_batch_size: 2
gradient_accumulation_steps: 1
max_steps: 2
warmup_steps: 0
optimizer: sgd
learning_rate: 0.1
bf16: false
seed: 1
dataset_num_proc: 1
"""
METHODS = {
    "SFT": "datasets: [{path: rows.jsonl, type: completion, field: prompt}]\n",
    "DPO": "rl: dpo\ndatasets: [{path: rows.jsonl, split: train, type: chatml.prompt_pairs}]\n",
}
(PLUGIN,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/trainers.md").read_text("utf-8"), re.S)
# The tests' build is not the wheel, and so has another name.
TRAIN = """
import sys, kernels, torch
fa = kernels.get_kernel("org/fused-activations", version=1, trust_remote_code=True)
sys.modules["fused_activations"] = fa
sys.modules["fused_activations.compat"] = fa.compat
sys.modules["fused_activations.compat.axolotl"] = fa.compat.axolotl
from axolotl.cli.train import do_cli
torch.manual_seed(0)  # Axolotl seeds only after it has made the adapters.
do_cli("job.yaml")
"""


def train(directory, settings, status=0):
    """Axolotl's log, and the trained adapters."""
    from safetensors.torch import load_file

    (directory / "job.yaml").write_text(f"{JOB}{settings}output_dir: out\n")
    environment = {"AXOLOTL_DO_NOT_TRACK": 1, "HF_HUB_OFFLINE": 1, "HF_HOME": directory / "home"}
    log = output_of_python(["-c", TRAIN], environment, status, directory, subprocess.STDOUT)
    return log, status or load_file(directory / "out/adapter_model.safetensors")


@pytest.fixture
def directory(tmp_path):
    save_small_checkpoint(tmp_path)
    rows = [
        {"prompt": f"{n} and one is", "chosen": f" {n + 1}", "rejected": " 0"} for n in range(8)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


@needs_axolotl
@pytest.mark.parametrize("method", METHODS)
def test_the_plugin_fuses_logs_and_learns_the_same(method, directory):
    _, expected = train(directory, f"{METHODS[method]}lora_mlp_kernel: false\n")
    log, adapters = train(directory, METHODS[method] + PLUGIN)
    assert "fused-activations: 9 fused" in log and "layers.0.mlp: it is excluded" in log
    assert "layers.1.mlp: gated silu with all the projections and their LoRA" in log
    assert "Auto-enabling LoRA kernel" not in log and "turns off" not in log
    assert all(weight.any() for weight in adapters.values())
    torch.testing.assert_close(adapters, expected, rtol=1e-3, atol=1e-6)


@needs_axolotl
def test_axolotls_own_kernels_give_way_with_a_warning(directory):
    settings = METHODS["SFT"] + PLUGIN.replace(": projections", ": input")
    log, _ = train(directory, f"{settings}lora_mlp_kernel: true\nlora_o_kernel: true\n")
    assert "turns off lora_mlp_kernel, lora_o_kernel" in log and "keeps only its input" in log


@needs_axolotl
def test_a_bad_setting_is_refused_before_the_model_loads(directory):
    log, _ = train(directory, METHODS["SFT"] + PLUGIN.replace(": projections", ": all"), status=1)
    assert re.search(r"fused_activations_keep\s+Input should be 'projections'", log)


@pytest.mark.skipif(importlib.util.find_spec("axolotl") is not None, reason="has Axolotl")
def test_without_axolotl_the_error_names_it():
    with pytest.raises(ModuleNotFoundError, match="axolotl"):
        fa.compat.axolotl  # noqa: B018
