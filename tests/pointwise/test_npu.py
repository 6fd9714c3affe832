"""The Ascend backend, against a stand-in device."""

import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from oracles import GPT_OSS, TRUE, gating_formula, halves
from reference import ENTRY_POINTS, first_half, in_float64, relative_error
from support import (
    ACTIVATIONS,
    LAYOUTS,
    by_name,
    fa,
    in_fresh_process,
    one_warning,
    run_python,
    value_and_grads,
)

pytestmark = pytest.mark.skipif(
    not hasattr(torch._C, "_acc"), reason="this torch cannot define a device in Python"
)
on_npu = in_fresh_process(
    "import support, stand_in_npu", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1"
)


def operations(function, true, *inputs):
    """Check a call on the NPU against float64, and return the torch_npu operations that ran."""
    calls = sys.modules["stand_in_npu"].calls
    calls.clear()
    grad = torch.randn_like(true(*inputs))
    actual = value_and_grads(function, [x.to("npu") for x in inputs], grad.to("npu"))
    assert {(x.device.type, x.dtype) for x in actual} == {("npu", inputs[0].dtype)}
    expected = in_float64(true, inputs, grad)
    tolerance = 32 * torch.finfo(inputs[0].dtype).eps
    actual = [x.cpu().double() for x in actual]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return " ".join(calls)


def packed(gating, x, layout="gate_first", dim=-1):
    return operations(
        lambda x: fa.gated_packed(x, gating, layout=layout, dim=dim),
        lambda x: gating_formula(gating, *halves(x, layout, dim), TRUE),
        x,
    )


@on_npu
def test_every_function_is_right_and_fused_where_the_convention_matches():
    torch.manual_seed(0)
    x, up = 2 * torch.randn(2, 4, 6, 8)
    assert fa.backend(x.to("npu")) == "npu"
    for function, plain, arity in ENTRY_POINTS.values():
        operations(function, plain, *(x, up)[:arity])

    elementwise = {"gelu": "npu_gelu", "gelu_tanh": "npu_gelu", "quick_gelu": "npu_fast_gelu"}
    for name in ACTIVATIONS:
        op = elementwise.get(name)
        assert operations(by_name(name), TRUE[name], x) == (f"{op} {op}_backward" if op else "")
        gated = operations(by_name(name), lambda a, b, f=TRUE[name]: f(a) * b, x, up)
        assert gated == (f"{op} {op} {op}_backward" if op else "")
        for layout in LAYOUTS:
            expected = ""
            if (name, layout) == ("silu", "gate_first"):
                expected = "npu_swiglu npu_swiglu_backward"
            elif op == "npu_gelu" and layout != "interleaved":
                expected = "npu_geglu"
            for dim in -1, 0:
                assert packed(fa.Gating(name), x, layout, dim) == expected
    for gating in GPT_OSS, fa.Gating(scale=2), fa.Gating("gelu", gate_clamp=(-1, 1)):
        assert packed(gating, x) == ""
    assert f"{fa.__name__}._kernels" not in sys.modules


@on_npu
def test_beyond_the_limits_the_torch_backend_runs_and_the_exact_gelu_stays_exact():
    torch.manual_seed(0)
    x = 2 * torch.randn(4, 6)
    assert not torch.allclose(F.gelu(x.to("npu")).cpu(), F.gelu(x), atol=1e-4)
    for beyond in x.double(), x.T, x[:0], x.view(1, 1, 1, 1, 1, 1, 1, 4, 6):
        assert packed(fa.Gating("silu"), beyond) == packed(fa.Gating("gelu"), beyond) == ""
        assert operations(fa.gelu, F.gelu, beyond) == ""
    assert operations(fa.gelu, F.gelu, x[0, 0]) == ""
    with fa.use_backend("torch"):
        assert operations(fa.gelu, F.gelu, x) == ""
    with fa.use_backend("triton"), pytest.raises(RuntimeError, match="no Triton kernels for npu"):
        fa.silu(x.to("npu"))

    def slope(function):
        return lambda x: torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

    for function, true in (
        (fa.gelu, F.gelu),
        (fa.te.SwiGLU(), first_half(F.silu)),
    ):
        actual = value_and_grads(slope(function), [x.to("npu")])
        torch.testing.assert_close([y.cpu() for y in actual], value_and_grads(slope(true), [x]))

    model = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.GELU())
    expected = fa.laplacian(model, x)
    actual = fa.laplacian(model.to("npu"), x.to("npu"))
    torch.testing.assert_close(tuple(y.cpu() for y in actual), expected)

    del sys.modules["torch_npu"].npu_gelu  # An older release.
    assert operations(fa.gelu, F.gelu, x[:3]) == ""


@on_npu
def test_autocast_and_the_cache():
    torch.manual_seed(0)
    x, module = torch.randn(4, 256), fa.te.SwiGLU(cache_quantized_input=True)
    with torch.autocast("npu", torch.bfloat16):
        out = module(x.to("npu").requires_grad_())
    assert out.dtype == torch.bfloat16
    assert out.grad_fn.saved_tensors[0].nbytes == x.numel()
    actual, exact = (
        value_and_grads(module, [x.to("npu")])[1],
        value_and_grads(fa.gated_packed, [x])[1],
    )
    assert relative_error(actual.cpu(), exact) < 2**-4


@in_fresh_process(
    "import support, stand_in_npu, sys; sys.modules['torch_npu'] = None", CUDA_VISIBLE_DEVICES=""
)
def test_without_torch_npu():
    with pytest.warns(UserWarning, match="torch_npu cannot be imported"):
        assert operations(fa.gelu, F.gelu, torch.randn(8)) == ""


@pytest.mark.parametrize("chip", [104, 202, 240], ids=["first 910B", "310P3", "310B1"])
@on_npu
def test_a_chip_older_than_a2_gets_the_torch_backend(chip):
    sys.modules["torch_npu"].npu.get_soc_version = lambda: chip
    x = torch.randn(4, 8)
    with one_warning("need an Ascend A2 or later"):
        assert fa.backend(x.to("npu")) == "torch"
        assert packed(fa.Gating("silu"), x) == operations(fa.gelu, F.gelu, x.bfloat16()) == ""


@on_npu
def test_an_operation_that_fails_on_an_unknown_chip_gives_way_to_the_torch_backend():
    torch_npu = sys.modules["torch_npu"]
    torch_npu.npu.get_soc_version = lambda: -1
    torch_npu.npu_swiglu = tried = mock.Mock(wraps=torch_npu.npu_swiglu)
    with one_warning("a kernel of the npu backend failed.*not supported on this chip"):
        for tokens in 4, 4, 5:
            assert packed(fa.Gating("silu"), torch.randn(tokens, 8)) == ""
        assert operations(fa.gelu, F.gelu, torch.randn(4, 8).bfloat16()) == ""
    assert tried.call_count == 1


def test_other_devices_never_import_torch_npu(tmp_path):
    (tmp_path / "torch_npu.py").write_text("")
    code = "from support import *; fa.gelu(torch.ones(2)); print('torch_npu' in sys.modules)"
    assert run_python(f"import sys; sys.path.append({str(tmp_path)!r})\n{code}") == "False\n"
