"""`Report`."""

import re
from dataclasses import dataclass, field
from typing import Any

_NOTHING_FOUND = (
    "no module here is an activation or a gated MLP. Activations that larger modules call as "
    "functions cannot be fused: call ours there, such as `silu_mul`"
)


@dataclass
class Report:
    """What `fuse` or `explain` found in a model. Print it for a summary.

    Args:
        fused: The paths of the modules where our code runs.
        skipped: For each module that looks like a candidate but runs its own code, the reason.
        details: For each fused path, what runs there and what it keeps for backward.

    Example:
        >>> print(fa.fuse(nn.Sequential(nn.SiLU(), nn.Mish())))
        1 fused, 1 skipped
          fused   0: silu; keeps its input
          skipped 1: its forward calls mish
    """

    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"details": {}, **state})  # A pickle in format 1 has no details.

    def __str__(self) -> str:
        """Paths that differ only in their numbers share a line."""
        entries = [("fused  ", path, self.details.get(path, "")) for path in self.fused]
        entries += [("skipped", path, reason) for path, reason in self.skipped.items()]
        groups: dict[tuple[str, ...], list[str]] = {}
        for verdict, path, text in entries:
            groups.setdefault((verdict, re.sub(r"\b\d+\b", "*", path), text), []).append(path)
        lines = [f"{len(self.fused)} fused, {len(self.skipped)} skipped"]
        for (verdict, pattern, text), paths in groups.items():
            name = f"{pattern} ({len(paths)})" if len(paths) > 1 else paths[0] or "the model itself"
            lines.append(f"  {verdict} {name}{text and ': '}{text}")
        return "\n".join(lines) if entries else f"{lines[0]}: {_NOTHING_FOUND}"
