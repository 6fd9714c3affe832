"""The local build, and loading what it writes."""

import base64
import hashlib
import importlib.util
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from kernels import get_local_kernel

from project import PACKAGE, copy_project, edit
from scripts.build import BuildError, build, read_files
from support import ROOT, compiled, fa, private, run_python


@pytest.fixture
def project(tmp_path):
    return copy_project(tmp_path / "project")


def test_every_kernel_source_has_its_relative_link():
    links = {path.name: os.readlink(path) for path in (ROOT / PACKAGE / "_kernels").glob("*.py")}
    sources = [path.name for path in (ROOT / "kernels-src").glob("*.py")]
    assert links == {name: f"../../../kernels-src/{name}" for name in sources}


def test_each_variant_has_metadata_and_a_digest_of_every_other_file(tmp_path):
    variants = build(tmp_path)
    assert len(variants) == len(os.listdir(tmp_path)) == 7
    ids = set()
    for variant in variants:
        files = read_files(variant)
        metadata = json.loads(files.pop("metadata.json"))
        assert metadata["digest"]["files"] == {
            name: base64.b64encode(hashlib.sha256(data).digest()).decode()
            for name, data in files.items()
        }
        assert f"torch-{metadata['backend']['type']}" == variant.name.replace("universal", "cpu")
        assert files["_kernels/tiling.py"] == (ROOT / "kernels-src/tiling.py").read_bytes()
        assert not any(path.is_symlink() for path in variant.rglob("*"))
        ids.add(metadata["id"])
    assert len(ids) == len(variants)


def test_kernels_loads_it_without_a_warning():
    output = run_python(
        "import logging, sys, warnings, kernels, torch\n"
        "logging.basicConfig(stream=sys.stdout, level=logging.WARNING, force=True)\n"
        "warnings.simplefilter('error')\n"
        "print(kernels.get_kernel('org/fused-activations', version=1).silu(torch.zeros(1)))"
    )
    assert output == "tensor([0.])\n"


def test_old_clients_find_the_package_inside_the_variant(tmp_path):
    variant = build(tmp_path)[0]
    output = run_python(
        f"import sys, torch; sys.path.insert(0, {str(variant)!r})\n"
        "import fused_activations as old\n"
        "print(old.__all__, old.sigmoid(torch.zeros(())).item())"
    )
    assert output == f"{fa.__all__} 0.5\n"


def test_two_copies_of_one_build_share_its_operations(tmp_path, monkeypatch):
    variant = shutil.copytree(Path(fa.__file__).parent, tmp_path / "copy")
    spec = importlib.util.spec_from_file_location("second_copy", variant / "__init__.py")
    copy = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, copy)
    spec.loader.exec_module(copy)
    assert copy._ops.ops is private("_ops").ops
    for module in copy, fa:
        silu = compiled(module.silu, backend="aot_eager")
        assert silu(torch.ones(1)).item() == pytest.approx(0.7310586)


def test_two_builds_in_one_process_run_their_own_code(project):
    edit(project / PACKAGE / "_core/activations.py", "F.silu, _silu", "torch.neg, _silu")
    build(project / "build", project)
    other = get_local_kernel(project / "build")
    x = torch.ones(1)

    def both(x):
        return other.silu(x), fa.silu(x)

    for function in both, compiled(both, backend="aot_eager"):
        assert [y.item() for y in function(x)] == [-1, pytest.approx(0.7310586)]


def test_a_rebuild_is_reproducible_and_holds_only_what_the_builder_sees(project):
    first = read_files(build(project / "build", project)[0])
    (project / PACKAGE / "notes.txt").write_text("not Python")
    (project / "build/torch-cpu/stale.py").write_text("")
    assert read_files(build(project / "build", project)[0]) == first


def test_links_that_the_builder_would_skip_are_an_error(project):
    config = project / "build.toml"
    config.write_text(config.read_text().partition("[kernel.triton]")[0])
    with pytest.raises(BuildError, match="kernel-builder would skip"):
        build(project / "build", project)


def test_a_committed_ops_module_is_an_error(project):
    (project / PACKAGE / "_ops.py").write_text("ops = None")
    with pytest.raises(BuildError, match="the build generates it"):
        build(project / "build", project)


def test_an_editable_install_imports_and_does_not_disturb_the_build(project):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(project))
    first = read_files(build(project / "build", project)[0])
    list(builder.build(directory=str(project / "dist"), versions=["editable"]))
    code = "import fused_activations as fa; print(fa._ops.add_op_namespace_prefix('call'))"
    output = run_python(code, PYTHONPATH=str(project / "torch-ext"))
    assert re.fullmatch(r"_fused_activations_wheel_\w{12}::call\n", output)
    assert read_files(build(project / "build", project)[0]) == first


def test_a_directory_that_is_not_our_build_is_left_alone(tmp_path):
    (tmp_path / "torch-xpu").mkdir()
    (tmp_path / "torch-xpu/mine.txt").write_text("keep")
    with pytest.raises(BuildError, match="not a build of fused-activations"):
        build(tmp_path)
    assert read_files(tmp_path) == {"torch-xpu/mine.txt": b"keep"}
