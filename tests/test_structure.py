"""The rules of the package's layout, which docs/architecture.md explains."""

import ast
import re

import pytest

from project import PACKAGE
from support import ROOT

# Each may import only itself and those before it.
ORDER = ["_ops", "_kernels", "_host", "_core", "_runtime", "_pointwise", "_quantized", "_jets"]
ORDER += ["_mlp", "_experts", "_fusing", "layers", "te", "compat", "_pickles"]
ORDER += ["__init__", "__main__"]
FILES = {
    path.relative_to(ROOT / PACKAGE).with_suffix("").parts: ast.parse(path.read_bytes())
    for path in (ROOT / PACKAGE).rglob("*.py")
    if path.name != "_ops.py"
}
every_file = pytest.mark.parametrize("path", sorted(FILES), ids="/".join)


def imported(path):
    """The dotted names within the package that a file imports, also inside functions."""
    for node in ast.walk(FILES[path]):
        if isinstance(node, ast.ImportFrom) and node.level:
            start = (*path[: len(path) - node.level], *(node.module or "").split("."))
            yield from (tuple(filter(None, (*start, alias.name))) for alias in node.names)


@every_file
def test_imports_run_one_way(path):
    allowed = ORDER[: ORDER.index(path[0]) + 1] if path[0] != "_kernels" else ["_kernels"]
    assert [name for name in imported(path) if name[0] not in allowed] == []


def test_no_files_import_each_other():
    remaining = {
        path: {file for name in imported(path) for file in (name, name[:-1]) if file in FILES}
        for path in FILES
    }
    while ready := [path for path, needs in remaining.items() if not needs & set(remaining)]:
        for path in ready:
            del remaining[path]
    assert not remaining


def our_private_names():
    """Every name that the package itself defines, as a file, a variable or an attribute."""
    names = {part for path in FILES for part in path} | {"_ops"}
    for node in (n for path, tree in FILES.items() if path[0] != "_host" for n in ast.walk(tree)):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(getattr(node, "id", None) or getattr(node, "attr", None))
    return names


# NamedTuple's own methods, and names that belong to transformers, to peft, to Python or to us.
NOT_PRIVATE = our_private_names() | {"_replace", "_asdict", "_apply_gate"}
NOT_PRIVATE |= {"_experts_implementation", "_operator", "_fused_activations_runner"}
NOT_PRIVATE |= {"_did_swap_in_out_features", "_bias"}
# These have no underscore, but are not documented as stable either.
UNSTABLE = {"experimental", "trigger_wait", "knobs", "driver", "packed_metadata", "arg_names"}


def words(tree):
    """The attributes that a file reads, the names that it imports, and strings that are names."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.alias):
            yield from node.name.split(".")
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from node.module.split(".")
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.:]+", str(node.value)):
            yield from re.split("[.:]", str(node.value))


def private_words(tree):
    private = {word for word in words(tree) if re.fullmatch(r"_[A-Za-z].*", word)} - NOT_PRIVATE
    return private | (set(words(tree)) & UNSTABLE)


@every_file
def test_private_names_of_torch_and_triton_appear_only_in_the_host_folder(path):
    # Pickles list our own former modules. Kernels cannot import `_host`, so Gluon has its own file.
    if path[0] not in ("_host", "_pickles") and path != ("_kernels", "gluon_names"):
        assert private_words(FILES[path]) == set()


def test_that_search_finds_private_names():
    code = "from torch._C import _is_tracing; m._forward_hooks; vars(m)['_buffers']; t.knobs"
    found = {"_C", "_is_tracing", "_forward_hooks", "_buffers", "knobs"}
    assert private_words(ast.parse(code)) == found


def test_the_tests_mirror_the_folders_and_have_their_own_oracles():
    folders = {path[0].lstrip("_") for path in FILES if len(path) > 1}
    assert {path.parent.name for path in ROOT.glob("tests/*/test_*.py")} == folders | {"release"}
    users = [
        path.name
        for path in ROOT.glob("tests/**/*.py")
        if re.search(r"^(from|import) benchmarks", path.read_text("utf-8"), re.MULTILINE)
    ]
    assert users == ["test_docs.py"]  # It tests the code that writes the tables.
