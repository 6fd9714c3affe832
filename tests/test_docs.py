import json
import re

from benchmarks import report
from support import ROOT

DOCS = ROOT / "docs"


def test_the_examples_run(capsys):
    namespace = {}
    for page in ROOT / "README.md", DOCS / "backends.md":
        (code,) = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        exec(code, namespace)
    assert capsys.readouterr().out in ("triton\n", "torch\n")


def test_the_benchmark_page_shows_the_stored_measurements_and_keeps_its_prose(tmp_path):
    page = (DOCS / "benchmarks.md").read_text("utf-8")
    (tmp_path / "benchmarks.md").write_text(page + "an outdated row\n", "utf-8")
    report.write(json.loads((DOCS / "benchmarks.json").read_text()), tmp_path)
    assert (tmp_path / "benchmarks.md").read_text("utf-8") == page
    assert (tmp_path / "benchmarks.png").read_bytes().startswith(b"\x89PNG")
