"""Takes each private name away from torch, and checks that the package still computes.

torch needs most of these names itself. So each is renamed throughout torch's Python code, as a new
release might do, in a process that has not yet imported the package.
"""

import collections
import gc
import importlib.util
import os
import re
import sys
import traceback
import warnings
from pathlib import Path
from types import CodeType, FunctionType

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import fresh
import interpreter

# `support` is not imported here, because it would load the package too early.
HOST = Path(__file__).parents[2] / "torch-ext/fused_activations/_host"

# Without one of these, even an ordinary call gets the plain expression.
ESSENTIAL = [
    "torch._C:_is_tracing",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_is_fwd_grad_enabled",
    "torch._C:_are_functorch_transforms_active",
    "torch.autograd.forward_ad:_current_level",
    "torch.autograd.function:_SingleLevelFunction",
]
HOOKS = ["_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"]
OTHERS = [
    "torch._C:_FunctionBase",
    "torch._C:_storage_Use_Count",
    "torch._C._functorch:get_interpreter_stack",
    "torch._C._functorch:TransformType",
    "torch._C._functorch:unwrap_if_dead",
    "torch._C._functorch:peek_interpreter_stack",
    "torch._C._functorch:_unwrap_batched",
    "torch._C._functorch:_add_batch_dim",
    "torch._C._functorch:_unwrap_for_grad",
    "torch._C._functorch:_wrap_for_grad",
    "torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter",
    "torch._functorch.pyfunctorch:VmapInterpreter",
    "torch._functorch.utils:enable_single_level_autograd_function",
    "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "torch.utils._pytree:register_pytree_node",
    "torch._guards:active_fake_mode",
    "torch._C:_len_torch_function_stack",
    "torch._C:_get_function_stack_at",
    "torch._C:_get_dispatch_stack_at",
    "torch._C._autograd:_top_saved_tensors_default_hooks",
    "torch.fx.experimental.proxy_tensor:get_proxy_mode",
    "torch.fx.experimental.symbolic_shapes:guard_scalar",
    *[f"torch.nn.modules.module:_global{name}" for name in HOOKS],
]
OF_EACH_MODULE = [f"torch.nn:{name}" for name in (*HOOKS, "_modules", "_parameters", "_buffers")]
OF_THE_CLASS = ["torch.nn:_call_impl", "torch.nn:_replicate_for_data_parallel"]
FOR_CUDA = ["torch._C:_dynamo", "torch._C:_cuda_getDevice"]  # test_devices.py removes these.


def test_these_are_all_the_names_that_the_package_looks_up():
    source = "".join(path.read_text("utf-8") for path in HOST.glob("*.py"))
    looked_up = set(re.findall(r'"(torch[\w.]*:\w+)[.\w]*"', source))
    assert looked_up == {
        name for name in ESSENTIAL + OTHERS + FOR_CUDA if "_global" not in name
    } | {"torch.nn:Module", "torch._C:StorageBase"}


def rename(name):
    """Give an attribute a new name in every module of torch's, and in every function's code."""
    old = name.partition(":")[2]
    new = f"{old}_renamed"

    def renamed(item):
        if isinstance(item, CodeType):
            return item.replace(co_names=renamed(item.co_names), co_consts=renamed(item.co_consts))
        if isinstance(item, tuple):
            return tuple(map(renamed, item))
        return new if isinstance(item, str) and item == old else item

    for function in USERS[old]:
        function.__code__ = renamed(function.__code__)
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "torch" and old in getattr(module, "__dict__", ()):
            vars(module)[new] = vars(module).pop(old)
    if old in vars(nn.Module):
        setattr(nn.Module, new, vars(nn.Module)[old])
        delattr(nn.Module, old)
    assert old not in vars(importlib.import_module(name.partition(":")[0])) | vars(nn.Module())


USERS = collections.defaultdict(set)  # For each name, the functions of torch's that mention it.


def names_in(item):
    if isinstance(item, CodeType):
        return {*item.co_names, *names_in(item.co_consts)}
    if isinstance(item, tuple):
        return set().union(*map(names_in, item))
    return {item} if isinstance(item, str) else set()


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def in_every_mode(function, x):
    """Results of a function of one tensor, with and without derivatives, and through a tracer."""
    leaf = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(function(leaf).sum(), leaf, create_graph=True)
    results = [slope, *torch.autograd.grad(slope.sum(), leaf), torch.func.hessian(function)(x[0])]
    with forward_ad.dual_level():
        results.append(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent)
    with torch.no_grad():
        return [*results, function(x), function(x), make_fx(lambda x: function(x))(x)(2 * x)]


def check_the_package(name):
    from kernels import get_kernel

    fa = get_kernel("org/fused-activations", version=1, trust_remote_code=True)
    x, mlp = torch.randn(3, 4), MLP()
    expected = in_every_mode(mlp, x)
    report = fa.fuse(mlp)
    assert ("" in report.skipped) == ("torch.nn" in name)
    torch.testing.assert_close(in_every_mode(mlp, x), expected)
    expected = in_every_mode(lambda x: F.silu(x) * x.sin(), x)
    for function in fa.silu_mul, fa.SiLUMul.apply:
        actual = in_every_mode(lambda x, function=function: function(x, x.sin()), x)
        torch.testing.assert_close(actual, expected)
    values, scales = fa.gated_fp8(x, x)
    torch.testing.assert_close(values.float() * scales, F.silu(x) * x, rtol=0.07, atol=0.01)
    second = fa.laplacian(nn.Sequential(nn.Tanh()), x)[2]
    torch.testing.assert_close(second, -2 * x.tanh() / x.cosh() ** 2)

    # A missing name costs only the calls that need it.
    if importlib.util.find_spec("triton") and name not in ESSENTIAL:
        with fa.use_backend("triton"):
            assert fa.gelu(torch.tensor(-8.0)) < 0  # torch's own GELU is 0 there.
    if "guard_scalar" in name:
        compiled = torch.compile(fa.SiLUMul.apply, backend="eager", dynamic=True, fullgraph=True)
        for multiplier in 2.0, 3.0:
            torch.testing.assert_close(compiled(x, x, multiplier), F.silu(x * multiplier) * x)


def check_without(name):
    rename(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_the_package(name)
    (warning,) = [str(w.message) for w in caught if "fused-activations" in str(w.message)]
    assert name.partition(":")[2] in warning


def check_each_name():
    """Each check is a fork of this process, which has by then imported all that torch will."""
    torch.set_num_threads(1)
    in_every_mode(MLP(), torch.randn(3, 4))
    torch.compile(F.silu, backend="eager")(torch.ones(1))
    importlib.import_module("kernels")
    if importlib.util.find_spec("triton"):
        interpreter.speed_up()
    for item in gc.get_objects():
        if type(item) is FunctionType and item.__globals__.get("__name__", "").startswith("torch"):
            for name in names_in(item.__code__):
                USERS[name].add(item)
    gc.freeze()  # A collection in a fork would copy every page.
    failed = []
    for name in ESSENTIAL + OTHERS + OF_EACH_MODULE + OF_THE_CLASS:
        if not os.fork():
            try:
                check_without(name)
            except BaseException:
                print(name, traceback.format_exc(), flush=True)
                os._exit(1)
            os._exit(0)
        if os.wait()[1]:
            failed.append(name)
    assert not failed, failed


def test_without_any_one_name_the_package_imports_computes_and_warns_once():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    fresh.run(f"import {__name__}\n{__name__}.check_each_name()", 1, environment)
