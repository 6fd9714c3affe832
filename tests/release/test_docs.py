import json
import re

import pytest
import torch
from kernels import get_local_kernel
from transformers.models.llama.modeling_llama import LlamaMLP

from benchmarks import report
from project import PACKAGE, copy_project
from scripts.build import build
from support import ON_GPU, ROOT, needs_triton, randn, tensors_kept

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_the_examples_run(capsys, monkeypatch):
    """Each page's, after the README's."""
    # An example gives this class a hook, which must not outlast the test.
    for name in "kernel_layer_name", "kernel_condition":
        monkeypatch.setattr(LlamaMLP, name, None, raising=False)
    start = {}
    exec("\n".join(examples(PAGES[0])), start)
    details = "gated silu with all the projections; keeps gate and up"
    assert capsys.readouterr().out == (
        f"2 fused, 0 skipped\n  fused   model.layers.*.mlp (2): {details}\n"
    )
    torch.compiler.reset()
    for page in PAGES[1:]:
        if page.name != "architecture.md":
            with torch.compiler.set_stance(force_backend="inductor" if ON_GPU else "aot_eager"):
                exec("\n".join(examples(page)), dict(start))
    assert "self-check: passed" in capsys.readouterr().out

    # The page on fusing has unfused the model, and then kernelized it.
    with tensors_kept() as kept:
        start["model"].model.layers[0].mlp(randn(3, 128))
    assert len({x.data_ptr() for x in kept if x.shape == (3, 448)}) == 2


@needs_triton
def test_an_activation_is_added_as_the_guide_says(tmp_path):
    root = copy_project(tmp_path / "project")
    files = root / "kernels-src/formulas.py", root / PACKAGE / "_core/activations.py"
    for path, code in zip(files, examples(DOCS / "architecture.md")[1:], strict=True):
        path.write_text(f"{path.read_text('utf-8')}\n\n{code}", "utf-8")
    build(root / "build", root)
    fa, x = get_local_kernel(root / "build"), randn(6).requires_grad_()
    for backend in "triton", "torch":
        with fa.use_backend(backend):
            (slope,) = torch.autograd.grad(fa.gated(x, x, "exp").sum(), x)
            torch.testing.assert_close(slope, (1 + x) * x.exp())
            torch.testing.assert_close(fa.derivative(x, "exp", 3), x.exp())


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
    report.write(json.loads((DOCS / "benchmarks.json").read_text()), tmp_path)
    assert {name: (tmp_path / name).read_text("utf-8") for name in pages} == pages
    assert (tmp_path / "benchmarks.png").read_bytes().startswith(b"\x89PNG")
