"""Write build/torch-<backend>/ as kernel-builder does, without Nix."""

from __future__ import annotations

import argparse
import base64
import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import tomlkit

ROOT = Path(__file__).resolve().parent.parent

OPS_MODULE = """\
import torch

ops = getattr(torch.ops, "{namespace}")


def add_op_namespace_prefix(op_name: str) -> str:
    return "{namespace}::" + op_name
"""

# Old releases of `kernels` import <variant>/<package>/ rather than <variant>/.
COMPATIBILITY_MODULE = """\
import importlib.util
import sys
from pathlib import Path

_NAME = "{namespace}_flat"
if _NAME not in sys.modules:
    _spec = importlib.util.spec_from_file_location(_NAME, Path(__file__).parents[1] / "__init__.py")
    sys.modules[_NAME] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_NAME])
__all__ = sys.modules[_NAME].__all__
globals().update((name, getattr(sys.modules[_NAME], name)) for name in __all__)
"""


class BuildError(Exception):
    pass


def package_files(root: Path, config: dict[str, Any], package: str) -> dict[str, bytes]:
    """The package's files that kernel-builder would see, with links replaced by their targets."""
    directory = root / "torch-ext" / package
    paths = sorted(path for path in directory.rglob("*") if path.suffix in (".py", ".pyi"))
    visible = [root / "torch-ext"]
    visible += [root / src for table in config.get("kernel", {}).values() for src in table["src"]]

    files = {}
    for path in paths:
        target = path.resolve()
        if not target.is_file() or not any(target.is_relative_to(place) for place in visible):
            raise BuildError(
                f"{path} links to {target}, which kernel-builder would skip: a link's target must "
                "exist, in torch-ext/ or in the `src` of a kernel table in build.toml"
            )
        files[path.relative_to(directory).as_posix()] = target.read_bytes()
    if "__init__.py" not in files:
        raise BuildError(f"{directory} has no __init__.py")
    if "_ops.py" in files:
        raise BuildError(f"{directory / '_ops.py'} must not exist: the build generates it")
    return files


def digests(files: dict[str, bytes]) -> dict[str, str]:
    return {
        name: base64.b64encode(hashlib.sha256(content).digest()).decode()
        for name, content in sorted(files.items())
    }


def variant_files(
    general: dict[str, Any], package: str, backend: str, sources: dict[str, bytes]
) -> dict[str, bytes]:
    # `kernels` imports a build under its id, so different sources must get different ids.
    fingerprint = hashlib.sha256(json.dumps([general, digests(sources)]).encode()).hexdigest()
    namespace = f"_{package}_{backend}_{fingerprint[:12]}"
    files = {
        **sources,
        "_ops.py": OPS_MODULE.format(namespace=namespace).encode(),
        f"{package}/__init__.py": COMPATIBILITY_MODULE.format(namespace=namespace).encode(),
    }
    metadata = {
        "name": general["name"],
        "id": namespace,
        "version": general["version"],
        "license": general["license"],
        "python-depends": [],
        "backend": {"type": backend},
        "digest": {"algorithm": "sha256", "files": digests(files)},
    }
    return {**files, "metadata.json": json.dumps(metadata, indent=2).encode() + b"\n"}


def check_replaceable(variant: Path, name: str) -> None:
    if not variant.exists():
        return
    try:
        ours = json.loads((variant / "metadata.json").read_bytes())["name"] == name
    except (OSError, ValueError, KeyError, TypeError):
        ours = False
    if not ours:
        raise BuildError(f"{variant} exists and is not a build of {name}: move it away first")


def replace(variant: Path, files: dict[str, bytes]) -> None:
    """Swap in a complete directory, so that an interrupted build leaves no partial variant."""
    variant.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=variant.parent) as scratch:
        new = Path(scratch, "new")
        for name, content in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(content)
        if variant.exists():
            shutil.move(variant, Path(scratch, "old"))
        new.rename(variant)


def build(output: Path, root: Path = ROOT) -> list[Path]:
    root = root.resolve()
    config = tomlkit.parse((root / "build.toml").read_bytes()).unwrap()
    general = config["general"]
    package = general["name"].replace("-", "_")
    sources = package_files(root, config, package)
    variants = {backend: output / f"torch-{backend}" for backend in general["backends"]}
    for variant in variants.values():
        check_replaceable(variant, general["name"])
    for backend, variant in variants.items():
        replace(variant, variant_files(general, package, backend, sources))
    return list(variants.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build", help="default: build/")
    output = parser.parse_args().output
    try:
        variants = build(output)
    except (BuildError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Built {', '.join(variant.name for variant in variants)} in {output}")


if __name__ == "__main__":
    main()
