import pytest

from support import ON_GPU, run_python


def test_the_demo_learns_as_plain_pytorch_does_with_less_memory():
    lines = run_python("from examples.train_gated_mlp import main; main()").splitlines()
    assert f"backend: {'triton' if ON_GPU else 'torch'}" in lines
    plain, fused = ([float(cell) for cell in line[18:].split()] for line in lines[-2:])
    assert fused[1] < 0.9 * fused[0]
    assert fused[:2] == pytest.approx(plain[:2], rel=0.01)
    assert fused[3] < 0.85 * plain[3]
