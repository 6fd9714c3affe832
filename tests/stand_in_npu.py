"""An "npu" device whose memory is the CPU's, and a torch_npu that enforces its documentation.

Importing this changes torch for good, so it needs a process of its own.
"""

import sys
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("npu")
torch.npu.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
NPU, CPU = torch.device("npu", 0), torch.device("cpu")
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_memory = []  # An alias does not own its memory, so nothing is ever freed.


def _alias(x, device):
    """The same memory, as a tensor on `device`."""
    memory = x.untyped_storage()
    _memory.append(memory)
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device, memory.nbytes()
    )
    alias = torch.empty(0, dtype=x.dtype)
    if device == NPU:
        alias = torch._C._acc.create_empty_tensor((0,), x.dtype)
    aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNEL, alias, storage, x.storage_offset(), x.shape, x.stride()
    )
    return alias


def _on_cpu(function, *args, **kwargs):
    def to_cpu(x):
        if isinstance(x, torch.Tensor) and x.device.type == "npu":
            assert x.dtype != torch.float8_e4m3fn, "the NPU has no float8"
            return _alias(x, CPU)
        return CPU if isinstance(x, torch.device) else x

    moved = tree_map(to_cpu, (args, kwargs))
    originals = {id(new): old for new, old in zip(tree_leaves(moved), tree_leaves((args, kwargs)))}

    def to_npu(x):
        if not isinstance(x, torch.Tensor):
            return x
        return originals[id(x)] if id(x) in originals else _alias(x, NPU)

    return tree_map(to_npu, function(*moved[0], **moved[1]))


def _fallback(op, *args, **kwargs):
    if op.is_view:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    if op is aten._copy_from.default:
        return _on_cpu(lambda source, target, *_: target.copy_(source), *args)
    if op.overloadpacket in (aten.gelu, aten.gelu_backward):
        kwargs["approximate"] = "tanh"  # As on the real device, whatever was asked for.
    if op in (aten.eye.m_out, aten.abs.out, aten.nan_to_num.out):
        # Their `out` is empty, and an alias of that cannot grow.
        shape = args if op is aten.eye.m_out else args[0].shape
        kwargs["out"].data = _alias(torch.empty(shape, dtype=kwargs["out"].dtype), NPU)
    if op is aten.bitwise_and.Tensor_out:
        op = aten.bitwise_and  # A number that torch wrapped as a tensor arrives here unwrapped.
    return _on_cpu(op, *args, **kwargs)


_library = torch.library.Library("_", "IMPL")
_library.fallback(_fallback, "PrivateUse1")
_library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

torch_npu = sys.modules["torch_npu"] = ModuleType("torch_npu")
torch_npu.npu = SimpleNamespace(get_soc_version=lambda: 223)  # A 910B3, of the A2 generation.
calls = []


def _operation(function):
    def checked(*args, **kwargs):
        chip = torch_npu.npu.get_soc_version()
        if not (220 <= chip < 240 or chip >= 250):
            raise RuntimeError(f"{function.__name__} is not supported on this chip")
        for x in args:
            assert x.device == NPU
            assert x.dtype == args[0].dtype
            assert x.dtype in (torch.float16, torch.bfloat16, torch.float32)
            assert 1 <= x.dim() <= 8 and x.numel() and x.is_contiguous()
            assert not (x.requires_grad and torch.is_grad_enabled()), "first order only"
        calls.append(function.__name__)
        return _on_cpu(function, *args, **kwargs)

    setattr(torch_npu, function.__name__, checked)
    return function


def _gradient(function, grad, x, **kwargs):
    with torch.enable_grad():
        return torch.autograd.grad(function(x.requires_grad_(), **kwargs), x, grad)[0]


@_operation
def npu_swiglu(x, dim=-1):
    first, second = x.chunk(2, dim)
    return F.silu(first) * second


@_operation
def npu_swiglu_backward(grad, x, dim=-1):
    return _gradient(npu_swiglu, grad, x, dim=dim)


@_operation
def npu_gelu(x, approximate="none"):
    return F.gelu(x, approximate=approximate)


@_operation
def npu_gelu_backward(grad, x, approximate="none"):
    return _gradient(npu_gelu, grad, x, approximate=approximate)


@_operation
def npu_fast_gelu(x):
    return x * torch.sigmoid(1.702 * x)


@_operation
def npu_fast_gelu_backward(grad, x):
    return _gradient(npu_fast_gelu, grad, x)


@_operation
def npu_geglu(x, dim=-1, approximate=1, activate_left=False):
    gate, up = x.chunk(2, dim)[:: 1 if activate_left else -1]
    gelu = F.gelu(gate, approximate=["none", "tanh"][approximate])
    return gelu * up, gelu
