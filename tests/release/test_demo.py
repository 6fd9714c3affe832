import re

import pytest

from support import ON_GPU, ROOT, output_of_python, real_checkpoint, run_python


def rows_of(lines):
    """The figures in the lines of a table that start with "plain" or "fused"."""
    rows = [line.split() for line in lines if re.fullmatch(r"(plain|fused)[ \d.e+-]+", line)]
    return [[float(cell) for cell in row[1:]] for row in rows]


def test_the_demo_learns_as_plain_pytorch_does_with_less_memory():
    lines = run_python("from examples.fuse_llama import main; main()").splitlines()
    assert f"backend: {'triton' if ON_GPU else 'torch'}" in lines
    reports = [line for line in lines if "mlp (4): gated silu with all the projections" in line]
    assert ["LoRA" in line for line in reports] == [True, False]
    rows = rows_of(lines)
    assert len(rows) == 4
    for plain, fused in rows[:2], rows[2:]:
        assert fused[1] < 0.9 * fused[0]
        assert fused[:2] == pytest.approx(plain[:2], rel=0.01, abs=0.01)
        assert fused[2] < 0.8 * plain[2]
    assert sum("× the speed" in line for line in lines) == 2 * ON_GPU
    assert any("cannot show the speed" in line for line in lines) != ON_GPU


@pytest.mark.exhaustive  # The plate is solved in the same way.
def test_each_method_solves_the_wave_equation(tmp_path):
    arguments = ["wave", "--steps", "200", "--plot", str(tmp_path / "new" / "errors.png")]
    code = f"from examples.solve_wave import *; import sys; sys.argv = {arguments}; main()"
    lines = run_python(code, OMP_NUM_THREADS="1").splitlines()
    methods = 3 if ON_GPU else 2
    assert sum("step" in line and "error" in line for line in lines) == methods * 10
    percentages = [float(line[16:].split()[0].rstrip("%")) for line in lines[-methods:]]
    assert max(percentages) < 5
    assert (tmp_path / "new" / "errors.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.exhaustive  # jets/test_partials.py has its equation.
def test_the_plate_is_solved(tmp_path):
    arguments = ["plate", "--steps", "100", "--plot", str(tmp_path / "new" / "errors.png")]
    code = f"from examples.solve_plate import *; import sys; sys.argv = {arguments}; main()"
    *_, last_step, _ = run_python(code, OMP_NUM_THREADS="1").splitlines()
    assert float(last_step.split()[-1].rstrip("%")) < 2
    assert (tmp_path / "new" / "errors.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.exhaustive  # The demo trains LoRA too, and fusing/test_models.py this checkpoint.
@pytest.mark.parametrize("options", [[], ["--4-bit"]], ids=["LoRA", "QLoRA"])
def test_finetuning_a_real_checkpoint_gives_the_same_losses_with_less_memory(options):
    arguments = ["-m", "examples.finetune_lora", "--model", real_checkpoint(), "--steps", 2]
    lines = output_of_python(arguments + options, {}, cwd=ROOT).splitlines()
    assert "150 fused, 0 skipped" in lines
    if ON_GPU or not options:  # Without a GPU, bitsandbytes decodes its weights itself.
        assert any(re.search(r"mlp \(30\): .* with all the .* and their LoRA", x) for x in lines)
    assert sum("  step  " in line for line in lines) == 4
    plain, fused = rows_of(lines)
    assert fused[:2] == pytest.approx(plain[:2], rel=0.01 if ON_GPU else 1e-3)
    assert fused[3] < 0.8 * plain[3]
