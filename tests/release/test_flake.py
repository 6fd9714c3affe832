"""kernel-builder needs the flake's commit, which Nix hides unless the lock file is up to date."""

import json
import re
import shutil
import subprocess

import pytest

from project import commit, copy_project, edit
from support import ROOT

(FLAGS,) = re.findall(r"nix build (.*) \"", (ROOT / ".github/workflows/release.yml").read_text())


def test_the_lock_pins_the_flakes_builder_and_the_workflow_may_not_change_it():
    (pinned,) = re.findall(r"github:huggingface/kernels/(\w+)", (ROOT / "flake.nix").read_text())
    builder = json.loads((ROOT / "flake.lock").read_text())["nodes"]["kernel-builder"]
    assert builder["locked"]["rev"] == builder["original"]["rev"] == pinned
    assert [flag for flag in FLAGS.split() if "lock" in flag] == ["--no-update-lock-file"]


@pytest.mark.skipif(not shutil.which("nix"), reason="needs Nix")
def test_with_the_workflows_flags_the_flake_knows_its_commit(tmp_path):
    root = copy_project(tmp_path / "project", ["flake.nix", "flake.lock"])
    # The builder's own outputs would need the network.
    edit(root / "flake.nix", "kernel-builder.lib.genKernelFlakeOutputs", "")
    edit(root / "flake.nix", "inherit self;", "inherit (self) shortRev;")
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=commit(root), text=True)
    nix = ["nix", "--extra-experimental-features", "nix-command flakes", "--offline"]
    evaluate = [*nix, "--store", tmp_path / "store", "eval", "--raw", *FLAGS.split(), ".#shortRev"]
    assert subprocess.check_output(evaluate, cwd=root, text=True) == head[:7]
