"""What is timed, and against whom."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any, Callable

import torch
import torch.nn.functional as F
import triton
from kernels import get_kernel
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import Tensor

from .timing import Call, gpu_time, interleaved, wall_time

Function = Callable[..., Tensor]
Row = dict[str, Any]

fa = get_kernel("org/fused-activations", version=1, trust_remote_code=True)

SHAPES = [(8192, 14336), (8192, 11008), (4096, 18944), (4096, 28672), (65536, 768)]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
GATED: dict[str, dict[str, Function]] = {
    "SiLUMul": {
        "ours": fa.SiLUMul.apply,
        "eager": lambda a, b: F.silu(a) * b,
        "Liger": LigerSiLUMulFunction.apply,
    },
    "GELUMul": {
        "ours": fa.GELUMul.apply,
        "eager": lambda a, b: F.gelu(a, approximate="tanh") * b,
        "Liger": LigerGELUMulFunction.apply,
    },
}


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def with_compiled(contenders: dict[str, Function]) -> dict[str, Function]:
    torch.compiler.reset()
    return {**contenders, "compile": torch.compile(contenders["eager"], dynamic=False)}


def prepare_forward(function: Function, inputs: Sequence[Tensor], grad: Tensor) -> Call:
    return partial(function, *(x.detach().requires_grad_() for x in inputs))


def prepare_backward(function: Function, inputs: Sequence[Tensor], grad: Tensor) -> Call:
    # Liger's backward overwrites its inputs, so every call gets copies, with the same strides.
    copies = [x.new_empty_strided(x.shape, x.stride()).copy_(x).requires_grad_() for x in inputs]
    return partial(torch.autograd.grad, function(*copies), copies, grad)


def both_passes(contenders: dict[str, Function], inputs: Sequence[Tensor], grad: Tensor) -> Row:
    """Each pass's times, with "ceiling": `torch.add`'s time, scaled to the bytes of that pass."""
    addends = [randn(*grad.shape, dtype=grad.dtype) for _ in range(2)]
    passes = {
        "forward": (prepare_forward, len(inputs) + 1),
        "backward": (prepare_backward, 2 * len(inputs) + any(grad.stride())),
    }
    row = {}
    for name, (prepare, tensors_moved) in passes.items():
        samplers = {k: gpu_time(partial(prepare, f, inputs, grad)) for k, f in contenders.items()}
        samplers["ceiling"] = gpu_time(lambda: partial(torch.add, *addends))
        row[name] = interleaved(samplers, rounds=10)
        row[name]["ceiling"] *= tensors_moved / 3
    return row


def large() -> Iterator[Row]:
    for dtype in DTYPES:
        for name, contenders in GATED.items():
            for shape in SHAPES:
                gate, up, grad = (randn(*shape, dtype=dtype) for _ in range(3))
                times = both_passes(with_compiled(contenders), [gate, up], grad)
                yield {"dtype": str(dtype)[6:], "function": name, "shape": shape, **times}


def other_cases() -> Iterator[Row]:
    tokens, width = SHAPES[0]
    gate, up, grad = (randn(tokens, width) for _ in range(3))
    odd = [randn(tokens - 1, width - 1) for _ in range(3)]
    swiglu = fa.silu_mul, GATED["SiLUMul"]["eager"]
    exact = partial(fa.gelu_mul, approximate="none"), lambda a, b: F.gelu(a) * b
    cases: dict[str, tuple[Function, Function, Sequence[Tensor], Tensor]] = {
        "`silu_mul` on `chunk` views": (*swiglu, randn(tokens, 2 * width).chunk(2, -1), grad),
        "`silu_mul` under `.sum()`": (*swiglu, [gate, up], randn().expand_as(gate)),
        "`silu_mul`, one row and column fewer": (*swiglu, odd[:2], odd[2]),
        "`gelu_mul`, exact": (*exact, [gate, up], grad),
        "`silu`": (fa.silu, F.silu, [gate], grad),
        "`sigmoid`": (fa.sigmoid, torch.sigmoid, [gate], grad),
    }
    for name, (ours, eager, inputs, incoming) in cases.items():
        yield {"case": name, **both_passes({"ours": ours, "eager": eager}, inputs, incoming)}


def one_token() -> Iterator[Row]:
    contenders = with_compiled({"function": fa.silu_mul, **GATED["SiLUMul"]})
    gate, up, grad = (randn(1, 14336) for _ in range(3))
    leaves = [x.clone().requires_grad_() for x in (gate, up)]

    def step(function: Function) -> object:
        return torch.autograd.grad(function(*leaves), leaves, grad)

    modes: dict[str, Callable[[Function], Call]] = {
        "no gradients": lambda function: partial(function, gate, up),
        "forward, recording": lambda function: partial(function, *leaves),
        "forward and backward": lambda function: partial(step, function),
    }
    for mode, call in modes.items():
        samplers = {name: wall_time(call(function)) for name, function in contenders.items()}
        yield {"mode": mode, **interleaved(samplers, rounds=100)}


def setting() -> str:
    return (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"Triton {triton.__version__}, liger-kernel {version('liger-kernel')}"
    )


def measure() -> dict[str, Any]:
    torch.manual_seed(0)
    results: dict[str, Any] = {"setting": setting()}
    with fa.use_backend("triton"):  # A fallback must fail rather than be timed.
        for part in one_token, large, other_cases:
            print(f"Timing {part.__name__.replace('_', ' ')}", flush=True)
            results[part.__name__] = list(part())
    return results
