import json
import re

from benchmarks import report
from support import ROOT

DOCS = ROOT / "docs"


def test_the_examples_run(capsys):
    namespace = {}
    pages = [
        DOCS / f"{name}.md" for name in ("models", "api", "backends", "derivatives", "production")
    ]
    for page in ROOT / "README.md", *pages:
        examples = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        assert examples
        exec("\n".join(examples), namespace)
    printed = capsys.readouterr().out
    assert printed == "2 fused, 0 skipped\n  fused   model.layers.*.mlp (2)\n"


def test_the_pages_show_the_stored_measurements_and_keep_their_prose(tmp_path):
    pages = {name: (DOCS / name).read_text("utf-8") for name in report.PAGES}
    for name, page in pages.items():
        (tmp_path / name).write_text(page + "an outdated row\n", "utf-8")
    report.write(json.loads((DOCS / "benchmarks.json").read_text()), tmp_path)
    assert {name: (tmp_path / name).read_text("utf-8") for name in pages} == pages
    assert (tmp_path / "benchmarks.png").read_bytes().startswith(b"\x89PNG")
