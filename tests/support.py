"""The package, loaded as users load it, and what the tests share."""

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fresh
from oracles import fa
from oracles import value_and_grads as value_and_grads

ROOT = Path(__file__).parent.parent
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HAS_TRITON = importlib.util.find_spec("triton") is not None
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = ["gate_first", "gate_last", "interleaved"]

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
HAS_JIT = hasattr(torch.jit, "trace")  # torch 2.16 has neither it nor `script`.
needs_jit = pytest.mark.skipif(not HAS_JIT, reason="needs TorchScript")
falls_back = pytest.mark.filterwarnings("ignore:fused-activations is using plain PyTorch")
stops_fusing = pytest.mark.filterwarnings("ignore:fused-activations has stopped fusing")
triton_only = pytest.mark.parametrize("backend", ["triton"], indirect=True)
torch_only = pytest.mark.parametrize("backend", ["torch"], indirect=True)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def private(name):
    return importlib.import_module(f"{fa.__name__}.{name}")


def public_names(module):
    return {name for name in vars(module) if not name.startswith("_")}


def forget_plans():
    for operation in private("_runtime.operation").OPERATIONS.values():
        operation.plans.entries.clear()
    private("_runtime.backends").FAILURES.entries.clear()
    private("_runtime.backends").FALLEN_BACK.clear()
    binding = private("_runtime.binding")
    binding.BINDINGS.entries.clear()
    for name in "_mlp.functional", "_experts.functional":
        private(name)._binder._last = binding._UNBOUND


ACTIVATIONS = list(private("_core.activations").ACTIVATIONS)
SMOOTH = [name for name, it in private("_core.activations").ACTIVATIONS.items() if it.smooth]


def by_name(activation):
    """An activation as a function of (x) or of (gate, up)."""
    return lambda *inputs: (fa.gated if len(inputs) == 2 else fa.activate)(*inputs, activation)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def leaves(count, *shape):
    return [randn(*shape, dtype=torch.float64).requires_grad_() for _ in range(count)]


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def every_kernel(gate, up, grad):
    """Results of calls that between them launch each kind of kernel. It takes matrices."""
    cached = functools.partial(fa.gated_linear, cache_quantized_input=True)
    results = value_and_grads(fa.silu_mul, [gate, up], grad) + value_and_grads(
        cached, [gate, up, grad]
    )
    results += fa.laplacian(torch.nn.Tanh(), gate[:, :2])
    with torch.inference_mode():
        q, scale = fa.gated_fp8(gate, up)
        return [*results, q.float(), scale, fa.derivative(gate, "gelu", 2)]


def compiled(function, **options):
    """Afresh and as one graph. Inductor is slow on the CPU, and has a test of its own there."""
    torch.compiler.reset()
    options = {"backend": "inductor" if ON_GPU else "aot_eager", **options}
    return torch.compile(function, fullgraph=True, **options)


def exhaustive(*values):
    """A slow case, beside others that check the same mechanism. It needs --exhaustive, or a GPU."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


# For slow tests of code that both backends share.
torch_is_exhaustive = pytest.mark.parametrize(
    "backend", ["triton", exhaustive("torch")], indirect=True
)
triton_is_exhaustive = pytest.mark.parametrize(
    "backend", [exhaustive("triton"), "torch"], indirect=True
)


def on_both_backends(name, cases, on_triton):
    """Parametrizes `name`. On Triton, the cases that are not in `on_triton` are exhaustive."""
    pairs = [("torch", case) for case in cases]
    pairs += [("triton", c) if c in on_triton else exhaustive("triton", c) for c in cases]
    return pytest.mark.parametrize(f"backend, {name}", pairs, indirect=["backend"])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def one_warning(pattern):
    """Exactly one warning of ours comes within the block, and it matches."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = [str(w.message) for w in caught if "fused-activations" in str(w.message)]
    assert re.search(pattern, message, re.DOTALL), message


def assert_gpu_user_is_warned_once(reason):
    """It needs no GPU, because it only asks which backend one would get."""
    choose = private("_runtime.backends").backend_for
    with one_warning(reason):
        assert {choose(torch.device("cuda", 0), None).value for _ in range(3)} == {"torch"}


class TensorsMade(TorchDispatchMode):
    """Lists the operations that return new, non-empty tensors."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        new = torch.is_tensor(result) and not (operation.is_view or operation._schema.is_mutable)
        if new and result.numel():
            self.operations.append(operation)
        return result


@contextlib.contextmanager
def tensors_kept():
    """Lists what autograd saves for backward."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: kept.append(x) or x.detach(), lambda x: x
    ):
        yield kept


def bytes_of(tensors):
    """Each storage counts once."""
    return sum(
        {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()
    )


def allocations(count):
    """What `TensorsMade` lists for a kernel's outputs. On a GPU they bypass the dispatcher."""
    return [] if ON_GPU else [torch.ops.aten.empty_strided.default] * count


def output_of_python(arguments, environment, status=0, cwd=None, stderr=subprocess.PIPE):
    """A variable set to None is removed."""
    merged = {**os.environ, **environment}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={name: str(value) for name, value in merged.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )
    assert result.returncode == status, result.stdout + (result.stderr or "")
    return result.stdout


def real_checkpoint():
    """The name of a small pretrained model. The test is skipped if that cannot be downloaded."""
    fetch = f"import huggingface_hub as h; h.hf_hub_download({CHECKPOINT!r}, 'model.safetensors')"
    try:  # Without a network, the client retries for minutes.
        subprocess.run([sys.executable, "-c", fetch], check=True, capture_output=True, timeout=60)
    except subprocess.SubprocessError:
        pytest.skip(f"{CHECKPOINT} cannot be downloaded")
    return CHECKPOINT


def run_python(code, **environment):
    """Run `code` in a new process that can import the tests, and return its output."""
    paths = [str(ROOT / "tests"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return output_of_python(["-c", code], {"PYTHONPATH": os.pathsep.join(paths), **environment})


def in_fresh_process(before="", ranks=1, **environment):
    """Run a test in its own process, after the code `before`. Its parameters must be literals.

    With several `ranks`, as many processes run it at once, each with its RANK set.
    """

    def decorate(test):
        @functools.wraps(test)
        def wrapper(**parameters):
            module = test.__module__
            call = f"{module}.{test.__name__}.__wrapped__(**{parameters!r})"
            fresh.run(f"{before}\nimport {module}\n{call}", ranks, {**os.environ, **environment})

        return wrapper

    return decorate
