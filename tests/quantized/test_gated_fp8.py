"""`gated_fp8`. `make sanitize` runs this file."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

from oracles import TRUE, gating_formula
from reference import CAPPED, EVERY_OPTION, relative_error
from support import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    ON_GPU,
    TensorsMade,
    allocations,
    assert_identical,
    fa,
    falls_back,
    forget_plans,
    needs_gpu,
    private,
    randn,
    tensor,
    triton_only,
)

E4M3 = torch.float8_e4m3fn
SILU, RELU = fa.Gating(), fa.Gating("relu")
SCALINGS = {
    "rows": {},
    "groups": {"group_size": 4},
    "a number": {"scale": 0.004},
    "a tensor": {"scale": tensor([0.004])},
}
every_scaling = pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)


def bits(results):
    return [results[0].view(torch.uint8), results[1]]


def check(gate, up, gating=SILU, **scaling):
    """Each scale is right, and each value is a nearest one, up to float32's rounding."""
    copies = gate.clone(), up.clone()
    q, scale = fa.gated_fp8(gate, up, gating, **scaling)
    assert_identical((gate, up), copies)
    true = gating_formula(gating, gate.double(), up.double(), TRUE)
    assert (q.dtype, scale.dtype, q.shape) == (E4M3, torch.float32, true.shape)
    assert q.is_contiguous()
    if "scale" in scaling:
        assert scale.item() == pytest.approx(float(scaling["scale"]))
        steps = scale.double().reshape(())
    else:
        group = scaling.get("group_size", true.shape[-1])
        peaks = true.unflatten(-1, (-1, group)).abs().amax(-1)
        torch.testing.assert_close(scale.double(), peaks / 448, rtol=1e-4, atol=1e-9)
        steps = scale.double().repeat_interleave(group, -1)
    exact = (true / steps).clamp(-448, 448)
    half_ulp = exact.abs().clamp(min=2**-6).log2().floor().exp2() / 16
    assert ((q.double() - exact).abs() <= half_ulp + 1e-4 * exact.abs() + 1e-6 / steps).all()
    return q, scale


@pytest.mark.parametrize("gating", [*map(fa.Gating, ACTIVATIONS), EVERY_OPTION, CAPPED], ids=str)
def test_every_activation(backend, gating):
    check(*randn(2, 3, 100), gating)


@every_scaling
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_is_rounded_once(backend, dtype, scaling):
    check(*randn(2, 2, 3, 40, dtype=dtype), **scaling)


@pytest.mark.parametrize(
    "rows, width, group",
    [(3, 1, None), (3, 2049, None), (2, 14336, None), (2, 40001, None)]
    + [(37, 384, 128), (5, 30, 1), (3, 288, 96), (2, 6000, 3000)],
)
def test_any_width_and_group(backend, rows, width, group):
    gate, up = randn(2, rows, width, dtype=torch.bfloat16)
    gate[0, -1], gate[1, 0] = 50, 60  # Peaks at both ends.
    check(gate, up, **({"group_size": group} if group else {}))


ARRANGEMENTS = {
    "halves": lambda x: x.chunk(2, -1),
    "interleaved": lambda x: (x[:, ::2], x[:, 1::2]),
    "transposed": lambda x: (x.T, x.flip(0).T),
    "offset": lambda x: (x[:, 1:9], x[:, 3:11]),
    "broadcast": lambda x: (x[:, None, :1], x),
    "one row": lambda x: (x[0], x[1]),
    "negated view": lambda x: (torch._neg_view(x), x),
    "two dtypes": lambda x: (x.half(), x.flip(0)),
}


@every_scaling
@pytest.mark.parametrize("kind", ARRANGEMENTS)
def test_any_strides(backend, kind, scaling):
    inputs = ARRANGEMENTS[kind](randn(8, 16))
    actual = check(*inputs, **scaling)
    if backend == "triton":
        dense = [x.resolve_neg().contiguous() for x in torch.broadcast_tensors(*inputs)]
        assert_identical(bits(actual), bits(fa.gated_fp8(*dense, **scaling)))


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0)])
def test_empty_tensors(backend, shape):
    x = randn(*shape)
    for scaling, last in ({}, 1), ({"group_size": 4}, shape[-1] // 4):
        q, scale = fa.gated_fp8(x, x, **scaling)
        assert (q.shape, scale.shape) == (shape, (*shape[:-1], last))
        assert (scale > 0).all()
    assert fa.gated_fp8(x, x, scale=2)[1].item() == 2


def test_a_static_scale_comes_back_and_suits_0_d_tensors(backend):
    scale = tensor(0.5)
    q, returned = fa.gated_fp8(tensor(2.0), tensor(3.0), "relu", scale=scale)
    assert q.item() == 12 and returned is scale
    assert fa.gated_fp8(tensor(2.0), tensor(3.0), "relu", scale=scale.mul_(2))[0].item() == 6


@pytest.mark.parametrize("native", [False, True] if ON_GPU else [False])
@triton_only
def test_rounding_is_torchs_at_every_tie_and_beside_it(backend, native):
    values = torch.arange(127, dtype=torch.uint8, device=DEVICE).view(E4M3).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    x = torch.cat([x, -x, tensor([1e-40, 460, 465, 1e30, torch.inf, -torch.inf, torch.nan])])
    forget_plans()
    with mock.patch.object(private("_quantized.on_triton"), "rounds_to_float8", lambda _: native):
        q, _ = fa.gated_fp8(torch.ones_like(x), x, "relu", scale=1.0)
    assert_identical(q.float(), x.clamp(-448, 448).to(E4M3).float().where(x.isfinite(), torch.nan))


@pytest.mark.parametrize("scaling", [{}, {"group_size": 2}], ids=["rows", "groups"])
def test_zeros_extremes_and_nan(backend, scaling):
    if backend == "triton" and not ON_GPU:
        pytest.importorskip("triton", "3.6", "an older interpreter's maximum keeps a NaN")
    rows = [(0, 0), (1e-42, 0), (3e38, -1e38), (torch.inf, 2), (-torch.inf, 2), (torch.nan, 2)]
    q, scale = fa.gated_fp8(tensor([[1.0, 1.0]]), tensor(rows), "relu", **scaling)
    assert q.float()[[0, 2], 0].tolist() == [0, 448]
    assert ((scale > 0) & scale.isfinite() & scale.reciprocal().isfinite()).all()
    restored = q.float() * scale
    assert restored[:3].isfinite().all() and restored[:2].abs().max() < 1e-38
    assert restored[3:, 0].isnan().all() and restored[3:, 1].tolist() == pytest.approx([2] * 3)


@every_scaling
def test_an_infinity_does_not_become_finite(backend, scaling):
    gate, up = torch.ones(2, 2, 8, device=DEVICE)
    up[1, 3] = torch.inf
    q, _ = fa.gated_fp8(gate, up, **scaling)
    assert_identical(q.float().isnan(), up.isinf())


def test_a_product_beyond_the_inputs_range_is_kept_and_a_small_scale_saturates(backend):
    gate, up = tensor([[60000, 60000]], torch.float16), tensor([[-60000, 1]], torch.float16)
    check(gate, up, RELU)
    assert fa.gated_fp8(gate, up, scale=1e-3)[0].float().tolist() == [[-448, 448]]


@every_scaling
@triton_only
def test_it_allocates_only_its_results(backend, scaling):
    gate, up = randn(4, 16).chunk(2, -1)
    with TensorsMade() as made:
        fa.gated_fp8(gate, up, **scaling)
    assert made.operations == allocations(2 - torch.is_tensor(scaling.get("scale")))


@needs_gpu
@pytest.mark.parametrize("kind", ["rows", "groups", "ue8m0", "static"])
@pytest.mark.parametrize("rows", [1, 5, 256])
def test_it_feeds_scaled_mm(backend, kind, rows):
    gate, up = randn(2, rows, 512, dtype=torch.bfloat16)
    weight = randn(128, 512).to(E4M3)
    quantized, weight_scale = {
        "rows": (fa.gated_fp8, torch.ones(1, 128)),
        "groups": (partial(fa.gated_fp8, group_size=128), torch.ones(4, 128)),
        "ue8m0": (partial(fa.gated_quantized, format="fp8_ue8m0"), torch.ones(4, 128)),
        "static": (partial(fa.gated_fp8, scale=0.05), torch.ones(())),
    }[kind]

    def product(q, scale):
        return torch._scaled_mm(q, weight.T, scale, weight_scale.cuda(), out_dtype=torch.bfloat16)

    q, scale = quantized(gate, up)
    if kind in ("groups", "ue8m0"):
        try:  # These operands are torch's own.
            product(gate.to(E4M3), torch.ones(4, rows, device=DEVICE).T)
        except (RuntimeError, ValueError) as error:
            pytest.skip(f"torch cannot multiply {rows} rows in groups of 128 here: {error}")
    restored = (q.float().view(rows, scale.numel() // rows or 1, -1) * scale[..., None]).flatten(1)
    assert relative_error(product(q, scale), restored @ weight.float().T) < 2**-8


@falls_back
def test_derivatives_raise_and_vmap_works():
    gate, up = randn(2, 3, 8)
    expected = bits(fa.gated_fp8(gate, up))
    batched = torch.vmap(fa.gated_fp8)(gate, up)
    torch.testing.assert_close([x.float() for x in bits(batched)], [x.float() for x in expected])
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="inference only.*forward mode"):
        fa.gated_fp8(forward_ad.make_dual(gate, up), up)
    with pytest.raises(RuntimeError, match="inference only.*torch.no_grad"):
        fa.gated_fp8(gate, up.requires_grad_())
    with torch.no_grad():
        assert_identical(bits(fa.gated_fp8(gate, up)), expected)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"group_size": 3}, ValueError, r"group_size must divide .* got 3 for shape \(2, 8\)"),
        ({"group_size": 0}, ValueError, "group_size must be 1 or more, got 0"),
        ({"group_size": 4.0}, TypeError, "group_size must be an integer, got float"),
        ({"group_size": 4, "scale": 1.0}, ValueError, "either group_size or a static scale"),
        ({"scale": 0}, ValueError, "scale must be positive.* got 0"),
        ({"scale": torch.nan}, ValueError, "scale must be positive.* got nan"),
        ({"scale": "max"}, TypeError, "scale must be a real number, got str"),
        ({"scale": randn(2)}, ValueError, r"scale must have one element, got shape \(2,\)"),
        ({"scale": randn().half()}, TypeError, "scale must be .*float32 tensor, got torch.float16"),
        ({"scale": randn().to("meta")}, ValueError, "scale must be on gate's device.* got meta"),
        ({"gate": randn(), "up": randn()}, ValueError, "a row to scale, got 0-d"),
        ({"up": randn(3)}, ValueError, "gate and up must have shapes that broadcast"),
        ({"gate": None}, TypeError, "gate must be a torch.Tensor, got NoneType"),
        ({"activation": "mish"}, ValueError, "activation must be one of .* got 'mish'"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        fa.gated_fp8(**{"gate": randn(2, 8), "up": randn(2, 8), **change})
