"""Gives a wheel or an editable install the `_ops.py` that kernel-builder gives a variant."""

from __future__ import annotations

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class OpsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        build = runpy.run_path(str(root / "scripts/build.py"))
        config = build["read_config"](root)
        package = build["package_name"](config["general"])
        sources = build["package_files"](root, config, package)
        namespace = build["build_id"](config["general"], "wheel", sources)

        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            path = root / "torch-ext" / package / "_ops.py"
        else:
            path = Path(self._scratch.name, "_ops.py")
            build_data["force_include"][str(path)] = f"{package}/_ops.py"
        path.write_text(build["OPS_MODULE"].format(namespace=namespace))

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
