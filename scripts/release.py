"""Assembles a release from the last commit, and checks that it loads."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from .build import BuildError, build, package_files, package_name, read_config, read_files

# With no GPU, the interpreter lets the check reach the Triton kernels too.
LOAD_CHECK = """
import importlib, importlib.util, os, pathlib, sys, kernels, torch
if not torch.cuda.is_available() and all(map(importlib.util.find_spec, ["triton", "numpy"])):
    os.environ.update(TRITON_INTERPRET="1", FUSED_ACTIVATIONS_BACKEND="triton")
package, *variants = sys.argv[1:]
for place in [*variants, package]:
    print("Checking", pathlib.Path(place).name, flush=True)
    name = place if place is package else kernels.get_local_kernel(pathlib.Path(place)).__name__
    if importlib.import_module(name + ".__main__").main():
        sys.exit(1)
"""


class Release(NamedTuple):
    repo_id: str
    branch: str
    commit: str
    files: dict[str, bytes]  # By their paths on the branch. README.md is the card.


def run(purpose: str, *command: object, directory: Path) -> str:
    """Nothing that we start needs the token, or may see another build of the package."""
    hidden = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "LOCAL_KERNELS", "FUSED_ACTIVATIONS_BACKEND")
    result = subprocess.run(
        [str(part) for part in command],
        cwd=directory,
        env={name: value for name, value in os.environ.items() if name not in hidden},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        last = result.stdout[max(result.stdout.rfind("Checking "), 0) :]
        raise BuildError(f"{purpose} failed:\n{last}")
    return result.stdout


def check_out(root: Path, source: Path) -> str:
    """Returns the commit. A clone holds nothing that git ignores."""
    status = ("git", "status", "--porcelain", "--untracked-files=normal")
    if changes := run("git status", *status, directory=root):
        raise BuildError(f"the tree is dirty. Commit or remove these first:\n{changes}")
    run("git clone", "git", "clone", "--quiet", ".", source, directory=root)
    return run("git rev-parse", "git", "rev-parse", "HEAD", directory=source).strip()


def check_same_code(prebuilt: Path, name: str, sources: dict[str, bytes]) -> None:
    """kernel-builder skips a link that dangles, and an old build may lie around."""
    files = read_files(prebuilt)
    generated = ("_ops.py", f"{name}/__init__.py")
    code = {path: files[path] for path in files if path.endswith(".py") and path not in generated}
    expected = {path: sources[path] for path in sources if path.endswith(".py")}
    if different := sorted({path for path, _ in code.items() ^ expected.items()}):
        raise BuildError(
            f"{prebuilt} was not built from this commit: {', '.join(different)} differ"
        )


def assemble(root: Path, prebuilt: Path | None = None) -> Release:
    """kernel-builder's variants in `prebuilt` take the place of our own of the same names."""
    with tempfile.TemporaryDirectory() as scratch:
        source, unpacked = Path(scratch, "source"), Path(scratch, "wheel")
        commit = check_out(root, source)
        config = read_config(source)
        general, package = config["general"], package_name(config["general"])
        if "/" not in (repo_id := general.get("hub", {}).get("repo-id", "")):
            raise BuildError('build.toml needs repo-id = "<owner>/<name>" under [general.hub]')

        variants = {variant.name: variant for variant in build(source / "build", source)}
        sources = package_files(source, config, package)
        for variant in prebuilt_variants(prebuilt) if prebuilt else []:
            check_same_code(variant, package, sources)
            variants[variant.name] = variant
        run("building the wheel", sys.executable, "-m", "hatchling", "build", directory=source)

        files = read_files(source / "dist", "dist/")
        for name, variant in variants.items():
            files |= read_files(variant, f"build/{name}/")
        for script in (source / "benchmarks").glob("benchmark*.py"):
            files[f"benchmarks/{script.name}"] = script.read_bytes()
        files["README.md"] = card(source, repo_id, general).encode()

        with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
            wheel.extractall(unpacked)
        check = (sys.executable, "-B", "-c", LOAD_CHECK, package, *variants.values())
        run("the load check", *check, directory=unpacked)
    return Release(repo_id, f"v{general['version']}", commit, files)


def prebuilt_variants(directory: Path) -> list[Path]:
    variants = [path.parent.resolve() for path in sorted(directory.glob("*/metadata.json"))]
    if not variants:
        raise BuildError(f"{directory} holds no variant")
    return variants


def card(source: Path, repo_id: str, general: dict[str, Any]) -> str:
    """As kernel-builder fills it in."""
    template = jinja2.Template(
        (source / "CARD.md").read_text("utf-8"),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    version, licence = general["version"], general["license"].lower()
    return template.render(repo_id=repo_id, version=version, license=licence)
