"""`Report`."""

import re
from dataclasses import dataclass, field


@dataclass
class Report:
    """What `fuse` did to a model. Print it for a summary. It holds no tensors and no modules.

    Args:
        fused: The paths of the modules that were fused.
        skipped: For each module that looked like a candidate but was left alone, the reason.

    Example:
        >>> print(fa.fuse(nn.Sequential(nn.SiLU(), nn.Mish())))
        1 fused, 1 skipped
          fused   0
          skipped 1: its forward calls mish
    """

    fused: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        """Paths that differ only in their numbers share a line."""
        entries = [("fused  ", path, "") for path in self.fused]
        entries += [("skipped", path, f": {reason}") for path, reason in self.skipped.items()]
        groups: dict[tuple[str, ...], list[str]] = {}
        for verdict, path, reason in entries:
            groups.setdefault((verdict, re.sub(r"\b\d+\b", "*", path), reason), []).append(path)
        lines = [f"{len(self.fused)} fused, {len(self.skipped)} skipped"]
        for (verdict, pattern, reason), paths in groups.items():
            name = f"{pattern} ({len(paths)})" if len(paths) > 1 else paths[0] or "the model itself"
            lines.append(f"  {verdict} {name}{reason}")
        return "\n".join(lines)
