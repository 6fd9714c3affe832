"""Copies of the project, to change, commit and install."""

import re
import shutil
import string
import subprocess

from support import CHECKPOINT, ROOT, output_of_python

PACKAGE = "torch-ext/fused_activations"
SOURCES = ["kernels-src", "torch-ext", "scripts", "benchmarks", "docs"]
SOURCES += [".gitignore", "build.toml", "pyproject.toml", "CARD.md", "LICENSE", "README.md"]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def save_small_checkpoint(directory):
    """Code that runs in `directory` gets this in place of the model that the docs download."""
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    config = LlamaConfig(vocab_size=100, hidden_size=64, intermediate_size=192, num_hidden_layers=2)
    LlamaForCausalLM(config).save_pretrained(directory / CHECKPOINT)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    letters = {token: i for i, token in enumerate([*special.values(), *string.printable[:97]])}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(letters, [])), **special
    )
    tokenizer.save_pretrained(directory / CHECKPOINT)


def copy_project(root, names=SOURCES):
    root.mkdir()
    for name in names:
        if (ROOT / name).is_dir():
            generated = shutil.ignore_patterns("__pycache__", "_ops.py")
            shutil.copytree(ROOT / name, root / name, symlinks=True, ignore=generated)
        else:
            shutil.copy(ROOT / name, root)
    return root


def edit(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new), "utf-8")


def commit(root):
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0"]
    for command in ["init"], ["add", "."], [*author, "commit", "--message", "test"]:
        subprocess.run(["git", *command], cwd=root, check=True, capture_output=True)
    return root


def python(*arguments, cwd, status=0, **environment):
    """Run it with no build at hand, and return all that it printed. None removes a variable."""
    environment = {"LOCAL_KERNELS": None, "TRITON_INTERPRET": None, **environment}
    return output_of_python(arguments, environment, status, cwd, subprocess.STDOUT)
