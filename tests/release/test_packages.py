"""What users and the Hub's tools get: pip's installs, the report, and the Hub's conventions."""

import importlib.util
import json
import os
import re

import pytest
import torch

from project import PACKAGE, commit, copy_project, examples, python, save_small_checkpoint
from scripts.build import build, read_files
from support import (
    DEVICE,
    HAS_TRITON,
    ON_GPU,
    ROOT,
    exhaustive,
    fa,
    forget_plans,
    needs_triton,
    private,
)

# What follows the README's lines: a training step on the kernels, which must match a plain one.
A_STEP = """
import os, runpy, sys, kernels, torch
assert fa.__file__.startswith(os.getcwd())
def step():
    tokens = torch.arange(6)[None]
    return torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))
fused = step()
fa.unfuse(model)
torch.testing.assert_close(fused, step())
print("backend:", fa.backend(fused[0]))
"""
ONLY_FOR_INSTALLS = """
class Act(torch.nn.SiLU):
    kernel_layer_name = "SiLU"
model, x = torch.nn.Sequential(torch.nn.Linear(2, 2), Act(), torch.nn.GELU()), torch.ones(2)
with kernels.use_kernel_mapping(fa.kernel_mapping()):
    kernels.kernelize(model, mode=kernels.Mode.TRAINING)
sys.modules["kernels"] = None
print(type(model[:2](x).grad_fn).__name__, fa.fuse(model).fused, type(model(x).grad_fn).__name__)
try:
    fa.kernel_mapping()
except ImportError as error:
    print(error)
runpy.run_module("fused_activations", run_name="__main__")
"""


def install(source, tmp_path):
    """With this environment's torch. The workflow does the same in a new environment."""
    pytest.importorskip("hatchling")
    root, site = commit(copy_project(tmp_path / "project")), tmp_path / "site"
    requirement = f"git+{root.as_uri()}"
    if source != "git":
        python("-m", "hatchling", "build", "--target", source, cwd=root)
        (requirement,) = (root / "dist").iterdir()
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    python("-m", "pip", "install", *options, "--target", site, requirement, cwd=tmp_path)
    root.rename(tmp_path / "gone")
    return site


def run_the_readmes_job(job, directory, then="", **environment):
    save_small_checkpoint(directory)
    backend = "triton" if HAS_TRITON else "torch"
    environment |= {"TRITON_INTERPRET": "1", "FUSED_ACTIVATIONS_BACKEND": backend}
    printed = python(
        "-c", job + A_STEP + then, cwd=directory, CUDA_VISIBLE_DEVICES="", **environment
    )
    assert "2 fused, 0 skipped\n" in printed and f"backend: {backend}\n" in printed
    return printed


@pytest.mark.parametrize("source", [exhaustive("wheel"), "sdist", exhaustive("git")])
def test_an_install_has_every_file_and_runs_the_readmes_job(source, tmp_path):
    site = install(source, tmp_path)
    installed, sources = read_files(site / "fused_activations"), read_files(ROOT / PACKAGE)
    assert installed == {**sources, "_ops.py": installed["_ops.py"]}

    printed = run_the_readmes_job(examples("README.md")[0], site, ONLY_FOR_INSTALLS)
    assert "FusedActivationBackward ['1', '2'] FusedBackward\n" in printed
    assert "kernel_mapping needs the kernels package: pip install kernels\n" in printed
    assert re.search(r"fused-activations: [\d.]+ \(_fused_activations_wheel_\w+\)", printed)
    assert printed.endswith("self-check: passed\n")


@pytest.mark.exhaustive  # test_publish.py runs the card too.
def test_get_kernel_runs_the_cards_job(tmp_path):
    build(tmp_path / "build")
    job = examples("CARD.md")[0].replace("{{ repo_id }}", "a/fork").replace("{{version}}", "1")
    run_the_readmes_job(job, tmp_path, LOCAL_KERNELS=f"a/fork={tmp_path / 'build'}")


def test_mypy_sees_our_signatures_in_a_users_script(tmp_path):
    pytest.importorskip("mypy")
    site = install("wheel", tmp_path)
    (tmp_path / "script.py").write_text(
        "import torch, fused_activations as fa\n"
        "x: torch.Tensor = fa.silu_mul(torch.ones(1), torch.ones(1))\n"
        "names: list[int] = fa.fuse(torch.nn.SiLU()).fused\n"
        "fa.laplacian(torch.tanh, x, dims='x')\n"
        "fa.te.SwiGLU(glu_interleave_size=2.5)\n"
        "fa.compat.liger.liger_swiglu(x)\n"
    )
    # Reading all of torch would take most of a minute.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\n"
        "[mypy-torch.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    printed = python("-m", "mypy", "script.py", cwd=tmp_path, status=1, PYTHONPATH=site)
    errors = re.findall(r"(\w+.py:\d+): error: .*\[([\w-]+)\]", printed)
    kinds = ["assignment", "arg-type", "arg-type", "call-arg"]
    assert errors == [(f"script.py:{line}", kind) for line, kind in enumerate(kinds, 3)]


def test_the_report_has_the_versions_and_each_devices_backend(capsys):
    assert private("__main__").main() == 0
    printed = capsys.readouterr().out
    assert f"({fa.__name__})\n" in printed
    for name in "torch", "kernels":
        assert f"\n{name}: {importlib.import_module(name).__version__}" in printed
    assert "\ncpu\n  backend: torch, because the kernels are for accelerators\n" in printed
    assert ("backend: triton, because its kernels can run there" in printed) == ON_GPU


@needs_triton
def test_the_report_says_why_a_forced_backend_fails(capsys, monkeypatch):
    for module in private("_runtime.backends"), private("__main__"):
        monkeypatch.setattr(module, "triton_obstacle", lambda device: "it is broken")
    forget_plans()
    with fa.use_backend("triton"):
        assert private("__main__").main() == 1
    assert re.search("(?s)self-check: FAILED.*cannot run: it is broken", capsys.readouterr().out)
    with fa.use_backend("torch"):
        assert private("__main__").main() == 0
    assert "backend: torch, because it is forced" in capsys.readouterr().out
    assert private("__main__")._reason_for_backend(torch.device("cuda")) == "it is broken"


def test_the_card_names_all_that_is_exported():
    card = (ROOT / "CARD.md").read_text("utf-8")
    assert [name for name in fa.__all__ if f"`{name}`" not in card] == []


def test_the_quick_subset_runs_on_what_kernel_builder_sees(tmp_path):
    root = copy_project(tmp_path / "source", ["tests", "torch-ext", "kernels-src", "build.toml"])
    variants = os.environ["LOCAL_KERNELS"].partition("=")[2]
    command = ["-m", "pytest", root / "tests", "-m", "kernels_ci", "-k", "not compiles"]
    printed = python(*command, cwd=tmp_path, LOCAL_KERNELS=f"a/fork={variants}")
    assert re.search(r"\b8 passed, 1 deselected", printed)


def test_kernels_benchmark(tmp_path):
    pytest.importorskip("tabulate")
    if importlib.util.find_spec("kernels.cli"):  # Older releases' commands need sigstore.
        pytest.importorskip("kernels.cli")
    if torch.version.cuda and DEVICE == "cpu":
        pytest.skip("kernels runs it on the device that torch was built for")
    root = copy_project(tmp_path / "project")
    build(root / "build", root)
    options = ["--iterations", "2", "--warmup", "1", "--output", "times.json"]
    code = (
        "import importlib.metadata as m; m.distribution('kernels').entry_points['kernels'].load()()"
    )
    python("-c", code, "benchmark", root, *options, cwd=tmp_path)
    results = json.loads((tmp_path / "times.json").read_text())["results"]
    assert {result["workload"]: result["verified"] for result in results} == {
        f"Gated.{name}": True for name in ("geglu", "one_token", "swiglu")
    }
