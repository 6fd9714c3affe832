"""kernel-builder's rules for Python code, and the variant that `kernels` picks for each host."""

import ast
import inspect
import platform
import sys
from types import SimpleNamespace
from unittest import mock

import kernels
import pytest
import torch

from project import PACKAGE, copy_project, edit
from scripts.build import build
from support import ROOT

MODULES = {
    path.relative_to(ROOT / PACKAGE).as_posix(): ast.parse(path.read_bytes())
    for path in (ROOT / PACKAGE).rglob("*.py")
    if path.name != "_ops.py"
}
STANDARD = sys.stdlib_module_names - {"tomllib"}  # Of Python 3.9.
ONLY_IN_FUNCTIONS = {"kernels", "torch_npu", "triton"}
TRITON_FILES = ("/launches.py", "/on_triton.py", "/kernel_arguments.py", "/direct_launch.py")
REGISTRATIONS = {"custom_op", "triton_op", "define", "impl", "Library"}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node, alias.name.partition(".")[0]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node, node.module.partition(".")[0]


def within(tree, kinds):
    return {n for outer in ast.walk(tree) if isinstance(outer, kinds) for n in ast.walk(outer)}


def is_prefixed(node):
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "add_op_namespace_prefix"


def registrations(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and node.args:
            name = ast.unparse(node.func).rpartition(".")[2]
            if name in REGISTRATIONS or (name.startswith("register_") and "hook" not in name):
                yield node


@pytest.mark.parametrize("name", MODULES)
def test_a_module_keeps_the_rules(name):
    tree = MODULES[name]
    ast.parse((ROOT / PACKAGE / name).read_bytes(), feature_version=(3, 9))
    if "from __future__ import annotations" not in ast.unparse(tree):  # 3.9 would evaluate `X | Y`.
        fields = ("annotation", "returns")
        hints = [getattr(node, field, None) for node in ast.walk(tree) for field in fields]
        assert not any("|" in ast.unparse(hint) for hint in hints if hint)

    # `test_without_triton` shows that these files are themselves imported late.
    for_triton = name.startswith("_kernels/") or name.endswith(TRITON_FILES)
    late = within(tree, ast.FunctionDef)
    for node, package in imports(tree):
        allowed = package in STANDARD or package == "torch" or (package == "triton" and for_triton)
        assert allowed or (package in ONLY_IN_FUNCTIONS and node in late), package
    assert not any(getattr(node, "module", None) == "_ops" for node in within(tree, ast.Try))


def test_every_operation_is_registered_in_the_builds_namespace():
    tests = [ast.parse(path.read_bytes()) for path in (ROOT / "tests").rglob("*.py")]
    decorators = [d for tree in tests for n in tree.body for d in getattr(n, "decorator_list", [])]
    calls = [call for tree in (*MODULES.values(), *decorators) for call in registrations(tree)]
    assert len(calls) >= 5
    assert [ast.unparse(call) for call in calls if not is_prefixed(call.args[0])] == []


def test_the_documented_step_to_edition_6_parses_and_builds(tmp_path, capfd):
    parser = pytest.importorskip("kernels._rust", reason="kernels 0.16 has no edition 6").Build
    root = copy_project(tmp_path / "project")
    for old, new in ("edition = 5", "edition = 6"), ('backend = "metal"', 'language = "cpp-metal"'):
        assert f"`{new}`" in (ROOT / "docs/releasing.md").read_text("utf-8")
        edit(root / "build.toml", old, new)
    assert len(parser.open(root).general.backends) == 4
    assert capfd.readouterr().err == ""  # An older edition is converted, with a warning.
    assert len(build(root / "build", root)) == 7


# What kernel-builder supports at the commit in flake.nix, and the oldest and newest torch of ours.
HOSTS = [
    (release, {toolkit: version}, variant)
    for release in ("2.8.0", "2.12.0", "2.13.0", "2.16.0")
    for toolkit, versions, variant in [
        ("cuda", ["12.6", "13.0", "13.2"], "cuda"),
        ("hip", ["7.1.0", "7.2.0"], "rocm"),
        ("xpu", ["20250302", "20260000"], "xpu"),
        ("mps", [True], "metal"),
        ("npu", [True], "cann"),
        ("neuron", [True], "universal"),
        ("cpu", [True], "cpu"),
    ]
    for version in versions
]


def test_kernels_resolver_gives_every_host_a_variant(tmp_path, monkeypatch):
    build(tmp_path)
    resolver = inspect.getmodule(kernels.get_kernel_variants)
    resolver = getattr(kernels, "variants", resolver)
    variants = resolver.get_variants_local(tmp_path)
    cann = SimpleNamespace(get_cann_version=lambda: "8.3.RC1")
    monkeypatch.setitem(sys.modules, "torch_npu.utils.collect_env", cann)
    for release, host, expected in HOSTS:
        for machine in "x86_64", "aarch64":
            toolkits = {name: host.get(name) for name in ("cuda", "hip", "xpu")}
            with (
                mock.patch.dict(vars(torch.version), toolkits, rocm=host.get("hip")),
                mock.patch.dict(
                    vars(torch), {k: True for k in host if k == "neuron"}, __version__=release
                ),
                mock.patch("torch.backends.mps.is_available", return_value="mps" in host),
                mock.patch("torch._C._get_privateuse1_backend_name", return_value=next(iter(host))),
                mock.patch.object(platform, "machine", return_value=machine),
                mock.patch.object(
                    platform, "system", return_value="Darwin" if "mps" in host else "Linux"
                ),
            ):
                chosen = resolver.resolve_variant(variants)[0].variant_str
            if expected == "cann" and kernels.__version__.startswith("0.16"):
                expected = "universal"  # It looks for torch-npu.
            assert chosen == f"torch-{expected}", (release, host)
