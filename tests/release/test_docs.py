import json
import re
import sys

import pytest
import torch
from kernels import get_local_kernel
from transformers.models.llama.modeling_llama import LlamaMLP

from benchmarks import headline, report
from benchmarks.__main__ import MEASURED_BY
from project import PACKAGE, copy_project, examples, save_small_checkpoint
from scripts.build import build
from support import ON_GPU, ROOT, fa, needs_triton, randn, tensors_kept

DOCS = ROOT / "docs"
STORED = DOCS / "benchmarks.json"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def run_examples(page, tmp_path, monkeypatch):
    """A page's examples share their variables, and need nothing from another page."""
    save_small_checkpoint(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "fused_activations", fa)
    # An example gives this class a hook, which must not outlast the test.
    for name in "kernel_layer_name", "kernel_condition":
        monkeypatch.setattr(LlamaMLP, name, None, raising=False)
    variables = {}
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="inductor" if ON_GPU else "aot_eager"):
        exec("\n".join(examples(page)), variables)
    return variables


PRINTED = {
    "finetuning.md": "all the projections and their LoRA; keeps gate and up\n",
    "trainers.md": "10 fused, 0 skipped",
    "backends.md": "self-check: passed",
}
TESTED_APART = ("README.md", "architecture.md", "fusing.md")
WITH_EXAMPLES = [page for page in PAGES if examples(page) and page.name not in TESTED_APART]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, capsys, tmp_path, monkeypatch):
    if page.name == "trainers.md":
        pytest.importorskip("trl")
    run_examples(page, tmp_path, monkeypatch)
    assert PRINTED.get(page.name, "") in capsys.readouterr().out


def test_the_readmes_example_prints_its_report(capsys, tmp_path, monkeypatch):
    run_examples("README.md", tmp_path, monkeypatch)
    details = "gated silu with all the projections; keeps gate and up"
    printed = capsys.readouterr().out.splitlines()[-2:]  # DeepSpeed prints when first imported.
    assert printed == ["2 fused, 0 skipped", f"  fused   model.layers.*.mlp (2): {details}"]


def test_the_page_on_fusing_ends_with_a_kernelized_model(tmp_path, monkeypatch):
    model = run_examples("docs/fusing.md", tmp_path, monkeypatch)["model"]
    with tensors_kept() as kept:
        model.model.layers[0].mlp(torch.randn(3, 64))
    assert len({x.data_ptr() for x in kept if x.shape == (3, 192)}) == 2


@needs_triton
def test_an_activation_is_added_as_the_guide_says(tmp_path):
    root = copy_project(tmp_path / "project")
    files = root / "kernels-src/formulas.py", root / PACKAGE / "_core/activations.py"
    for path, code in zip(files, examples(DOCS / "architecture.md")[1:], strict=True):
        path.write_text(f"{path.read_text('utf-8')}\n\n{code}", "utf-8")
    build(root / "build", root)
    extended, x = get_local_kernel(root / "build"), randn(6).requires_grad_()
    for backend in "triton", "torch":
        with extended.use_backend(backend):
            (slope,) = torch.autograd.grad(extended.gated(x, x, "exp").sum(), x)
            torch.testing.assert_close(slope, (1 + x) * x.exp())
            torch.testing.assert_close(extended.derivative(x, "exp", 3), x.exp())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_files_and_commands_exist(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.is_file()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    folders = PACKAGE, "kernels-src", "scripts", "tests", "benchmarks", "examples"
    sources = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py*")]
    for name in set(re.findall(r"[\w/-]+\.py\b", text)) - {"_ops.py"}:
        assert any(source.endswith(f"/{name.lstrip('/')}") for source in sources), name
    for target in re.findall(r"(?:`|^)make (\w+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def test_the_pages_show_the_stored_measurements_and_keep_their_prose(tmp_path):
    pages = {name: (DOCS / name).read_text("utf-8") for name in report.PAGES}
    for name, page in pages.items():
        (tmp_path / name).write_text(page + "an outdated row\n", "utf-8")
    report.write(json.loads(STORED.read_text()), tmp_path)
    assert {name: (tmp_path / name).read_text("utf-8") for name in pages} == pages
    assert (tmp_path / "benchmarks.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["README.md", "CARD.md"])
def test_the_headline_tables_show_the_stored_measurements(name, tmp_path):
    text, results = (ROOT / name).read_text("utf-8"), json.loads(STORED.read_text())
    (tmp_path / name).write_text(text.replace("| LoRA", "| outdated"), "utf-8")
    headline.write_tables(results, tmp_path / name)
    assert (tmp_path / name).read_text("utf-8") == text
    assert all(headline.table(results, heading) in text for heading in headline.TABLES)
    eager, ours = (results["lora"]["rows"][0][contender] for contender in ("eager", "ours"))
    cell = f"{eager[0] / ours[0]:.2f}×, {ours[2] / eager[2]:.0%}"
    assert f"| LoRA, not checkpointed | MLP | {cell} |" in text
    eager, ours = (results["checkpointed"]["rows"][0][each] for each in ("eager", "ours"))
    assert f"| LoRA | 1,024 tokens | {eager[0] / ours[0]:.2f}×, {ours[1] / eager[1]:.0%} |" in text


def test_every_part_of_the_benchmarks_is_measured_shown_and_stored():
    shown = {part for parts in report.PAGES.values() for part in parts}
    assert set(MEASURED_BY) == shown == set(json.loads(STORED.read_text())) > headline.PARTS
    for part, module in MEASURED_BY.items():
        assert f"\ndef {part}()" in (ROOT / f"benchmarks/{module}.py").read_text("utf-8")
