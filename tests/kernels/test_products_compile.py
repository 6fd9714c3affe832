"""Compiles our own matrix products for real GPUs. CI also runs this on the oldest Gluon we use."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from reference import EVERY_OPTION
from support import ACTIVATIONS, exhaustive, in_fresh_process, private, value_and_grads

triton = pytest.importorskip("triton")

import experts_formula  # noqa: E402

from mlps import adapted, adapters, operands, ours  # noqa: E402
from stand_in_gpu import StandInGPU  # noqa: E402

compiling = in_fresh_process(
    "import warnings; warnings.filterwarnings('error', 'fused-activations')",
    TRITON_INTERPRET=None,
    FUSED_ACTIVATIONS_BACKEND="triton",
    CUDA_VISIBLE_DEVICES="",
)
versions = private("_host.versions")
# The experts' kernels compile slowly, so CI leaves them to `make test-oldest-gluon`.
IS_OLDEST_GLUON = versions.release(triton.__version__) == versions.OLDEST_GLUON
needs_gluon = pytest.mark.skipif(
    versions.release(triton.__version__) < versions.OLDEST_GLUON, reason="needs a newer Triton"
)


@pytest.fixture(autouse=True)
def linker(request):
    if "gfx942" in request.node.name and triton.__version__.startswith("3.4."):
        pytest.skip("Triton 3.4 links AMD kernels with ROCm's own linker")


def binaries(kernel):
    return list(kernel.device_caches[0][0].values())


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@compiling
def test_the_few_token_kernel_compiles_once_for_each_bound_and_fits(target):
    StandInGPU(target, shared_memory=2**16)
    for tokens in range(1, 65):
        ours("gated")(
            *operands("gated", tokens, hidden=1032, width=72, outputs=8, dtype=torch.bfloat16)
        )
    compiled = binaries(private("_kernels.few_tokens").project_few_tokens)
    assert len(compiled) == 5  # For 1, 16, 32 and 64 tokens, and for one token's down projection.
    for binary in compiled if "sm" in target else ():
        assert re.search(r"ld\.global\S*\.v4|cp\.async\.cg", binary.asm["ptx"])


def sort_with_torch():
    """No kernel runs here, but torch indexes with the sort's results."""
    sort = private("_experts.routing").SORT
    sort.on_triton = lambda *given, kernel=sort.on_triton: (
        kernel(*given)(given[1]) and sort.on_torch(*given)
    )


@pytest.mark.parametrize(
    "target, dtype",
    [exhaustive("sm_80", "bfloat16"), ("sm_90", "float32"), exhaustive("gfx942", "float16")],
)
@compiling
def test_the_experts_kernels_compile_once_for_short_runs_and_once_for_long(target, dtype):
    gpu, counts = StandInGPU(target, shared_memory=2**16), []
    sort_with_torch()
    for tokens in 3, 16, 100, 129:
        index, inputs = experts_formula.problem(tokens, 2, 4, 80, 48, getattr(torch, dtype))
        function = experts_formula.ours(index, layout="interleaved")
        value_and_grads(function, inputs)
        counts.append(len(gpu.binaries))
    assert counts[0] == counts[1] < counts[2] == counts[3]


def adapted_experts_step(tokens, hidden, width, form):
    layout, ranks, is_transposed = experts_formula.FORMS[form]
    index, inputs = experts_formula.adapted_problem(
        (tokens, 2, 4, hidden, width), torch.bfloat16, form
    )
    value_and_grads(experts_formula.adapted(index, layout, ranks, is_transposed)[0], inputs)


@pytest.mark.parametrize(
    "target, shared_memory, form",
    [exhaustive("sm_89", 101376, "gated"), exhaustive("sm_80", 166912, "transposed")]
    + [exhaustive("gfx942", 2**16, "gated")],
)
@compiling
def test_the_experts_kernels_with_adapters_fit(target, shared_memory, form):
    """A launch raises if the kernel needs more shared memory than the GPU has."""
    StandInGPU(target, shared_memory=shared_memory)
    adapted_experts_step(100, 384, 256, form)
    kernels = private("_kernels.grouped")
    for binary in binaries(kernels.grouped_gemm) + binaries(kernels.grouped_weight_grad):
        assert "sm" not in target or "cp.async.cg" in binary.asm["ptx"]


@pytest.mark.parametrize(
    "target, rank", [("sm_89", 16), exhaustive("sm_80", 256), exhaustive("gfx942", 32)]
)
@compiling
def test_the_low_rank_kernels_compile_once_for_each_tiling_and_fit(target, rank):
    """A launch raises if the kernel needs more shared memory than the GPU has."""
    StandInGPU(target, shared_memory=2**16)
    steps = private("_mlp.low_rank")
    # Only a small adapter arrives in float32. A larger one is converted as it is joined.
    dtype = torch.float32 if rank <= steps.SMALL_RANK else torch.bfloat16
    A, B = torch.empty(rank, 1040, dtype=dtype), torch.empty(528, rank, dtype=dtype)
    term = steps.LoraTerm(True, True, True, False, 2.0, False)
    masked_dx = steps.LoraTerm(False, True, True, True, 1, True)
    products = (steps.Product(0, 1, 2, 0, rank, 1, False, dtype),)
    for tokens in 80, 97, 5001, 6000:
        x, mask = [torch.empty(tokens, 1040, dtype=each) for each in (torch.bfloat16, torch.bool)]
        xA, _ = steps.LOW_RANK.call(term, (x, A, B, mask))
        steps.LOW_RANK.call(masked_dx, (xA, A, mask, x))
        steps.ADAPTER_GRADS.call(products, (x, xA, mask))
    kernels = private("_kernels.low_rank")
    compiled = binaries(kernels.shrink_and_expand) + binaries(kernels.adapter_grads)
    assert len(compiled) == 5
    for binary in compiled if "sm" in target else ():
        assert re.search(r"ld\.global\S*\.v4|cp\.async\.cg", binary.asm["ptx"])


def remarks_of_the_assembler(ptx):
    from triton.backends.nvidia.compiler import get_ptxas

    with tempfile.TemporaryDirectory() as directory:
        (source := Path(directory) / "kernel.ptx").write_text(ptx)
        command = [
            get_ptxas(90).path,
            "-v",
            "--fmad=false",
            "--gpu-name=sm_90a",
            source,
        ]
        return subprocess.run(command, cwd=directory, capture_output=True, text=True).stderr


def hopper_steps(kind, activation, dtype, biases=True, transposed=False):
    """Two training steps at different sizes, with the trial that only a GPU can run left out."""
    trial = private("_mlp.hopper_trial")
    trial.after_trial = lambda prepare, problem, tensors, binary: prepare(tensors, 132)
    private("_mlp.epilogues").hopper_wins = lambda *sizes: True
    private("_mlp.epilogues").is_host_bound = lambda *tensors: False
    for tokens, width in (128, 16), (131, 24):
        inputs = operands(kind, tokens, hidden=8, width=width, outputs=8, dtype=dtype)
        inputs = [x.t().contiguous().t() if transposed and i else x for i, x in enumerate(inputs)]
        inputs = [x for x in inputs if biases or x.dim() == 2]
        if activation == "LoRA":
            scaling = 1.5 if dtype is torch.float16 else 1
            value_and_grads(adapted(kind, scaling=scaling), inputs + adapters(kind, inputs))
        else:
            value_and_grads(ours(kind, activation), inputs)


@needs_gluon
@pytest.mark.parametrize(
    "kind, activation, dtype, biases, transposed",
    [
        exhaustive("gated", "silu", "bfloat16", False, False),
        ("gated", "LoRA", "bfloat16", False, False),
        exhaustive("gated", "LoRA", "float16", False, False),
        exhaustive("unary", "gelu", "bfloat16", True, True),
        exhaustive("packed", "every option", "float16", True, False),
    ],
)
@compiling
def test_the_hopper_kernel_compiles_once_and_its_products_overlap(
    kind, activation, dtype, biases, transposed
):
    gpu = StandInGPU()
    activation = EVERY_OPTION if activation == "every option" else activation
    hopper_steps(kind, activation, getattr(torch, dtype), biases, transposed)
    compiled = binaries(private("_kernels.hopper").gemm_with_epilogue)
    others = binaries(private("_kernels.low_rank").adapter_grads)
    assert len(gpu.binaries) - len(others) == len(compiled) == 2
    for ptx in (binary.asm["ptx"] for binary in compiled):
        assert set(re.findall(r"st\.global\S*?\.(v\d|b\d+)\b", ptx)) == {"v4"}
        remarks = remarks_of_the_assembler(ptx)
        assert "Performance Loss" not in remarks
        # With all seven options at once, Triton 3.9 leaves the finishing warps short of registers.
        assert " 0 bytes spill stores" in remarks or activation is EVERY_OPTION


@needs_gluon
@pytest.mark.parametrize(
    "form",
    [
        "gated" if IS_OLDEST_GLUON else exhaustive("gated"),
        exhaustive("transposed"),
        exhaustive("not gated"),
    ],
)
@compiling
def test_the_grouped_hopper_kernels_compile_once_and_keep_their_loads_in_flight(form):
    StandInGPU()
    trial = private("_mlp.hopper_trial")
    trial.after_trial = lambda prepare, problem, tensors, binary: prepare(tensors, 132)
    sizes = [(100, 128, 192), (131, 128, 192) if form == "gated" else (131, 320, 128)]
    for each in sizes:  # Other widths compile the narrow GEMMs again, which takes long.
        adapted_experts_step(*each, form)
    kernels = private("_kernels.grouped_hopper")
    gemms = binaries(kernels.grouped_gemm_on_hopper)
    compiled = gemms + binaries(kernels.grouped_weight_grad_on_hopper)
    assert len(gemms) <= 4 and len(compiled) - len(gemms) == 2
    for ptx in (binary.asm["ptx"] for binary in compiled):
        # The ring waits for an arrival from each of 128 threads, so anything else would hang.
        assert re.search(r"^\s*cp\.async\.mbarrier\.arrive\.noinc", ptx, re.MULTILINE)
        assert len(re.findall(r"mbarrier\.init.*, 129;", ptx)) in (4, 6)
        assert ptx.count("fence.proxy.async") <= 1 and "st.global.b16" not in ptx
        assert "Performance Loss" not in remarks_of_the_assembler(ptx)


@needs_gluon
@compiling
def test_gluon_can_call_every_formula():
    """Gluon takes only a part of Triton's language. One small kernel tries them all."""
    StandInGPU()
    gl, gluon = private("_kernels.gluon_names").gl, private("_kernels.gluon_names").gluon

    @gluon.jit
    def kernel(x, RULE: gl.constexpr, FORMULA: gl.constexpr):
        at = x + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
        tile, number = gl.load(at), gl.load(x)
        options = (number, number, number, number, number, number, number, number)
        options += (number, number, number)
        gl.store(at, RULE((tile, tile, tile), options, FORMULA, True)[0])

    rule, names = (
        private("_kernels.rules").backward_and_forward,
        [*ACTIVATIONS, "gelu_16", "gelu_tanh_16"],
    )
    for name in names:
        kernel[(1,)](torch.empty(128), rule, getattr(private("_kernels.formulas"), name))
    assert len(binaries(kernel)) == len(names)
