"""Builds the package for `get_kernel`, and turns on Triton's interpreter if there is no GPU."""

import os
import tempfile
from pathlib import Path

import pytest
import torch

from scripts.build import build


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # The other workers need the other cores.
        return  # An xdist worker inherits the environment.
    directory = tempfile.TemporaryDirectory()
    config.add_cleanup(directory.cleanup)
    build(Path(directory.name))
    os.environ["LOCAL_KERNELS"] = f"org/fused-activations={directory.name}"
    os.environ.pop("FUSED_ACTIVATIONS_BACKEND", None)
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def faster_interpreter():
    """It patches `tl` at a launch, and again at each call within. That is half of its time."""
    from support import HAS_TRITON, ON_GPU

    if HAS_TRITON and not ON_GPU:
        from triton.runtime.interpreter import InterpretedFunction

        ordinary = InterpretedFunction.__call__

        def call(self, *args, **kwargs):
            if "._kernels." in self.fn.__module__:
                return self.rewrite()(*args, **kwargs)
            return ordinary(self, *args, **kwargs)

        InterpretedFunction.__call__ = call


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    """Runs the test with each backend forced. Parametrize it indirectly to pick one."""
    from support import HAS_TRITON, fa

    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    with fa.use_backend(request.param):
        yield request.param
