"""Builds the package for `get_kernel`, and turns on Triton's interpreter if there is no GPU."""

import atexit
import collections
import compileall
import gc
import importlib.util
import os
import tempfile
from pathlib import Path

import pytest
import torch

# kernel-builder's `ci-test` has the tests and its own build, but nothing else of the project.
UNDER_BUILDER = not (Path(__file__).parent.parent / "scripts").is_dir()
HAS_TRITON = importlib.util.find_spec("triton") is not None


def pytest_addoption(parser):
    parser.addoption("--variants", type=Path, help="test these, instead of a fresh build")
    parser.addoption("--exhaustive", action="store_true", help="run the slow variations too")
    parser.addoption("--programs", type=int, help="how many each property test draws for a seed")


def pytest_runtest_setup(item):
    is_wanted = item.config.option.exhaustive or torch.cuda.is_available()
    if item.get_closest_marker("exhaustive") and not is_wanted:
        pytest.skip("needs --exhaustive, or a GPU")


def pytest_ignore_collect(collection_path, config):
    """The other files need more than torch, kernels and pytest, even to be imported."""
    if config.option.markexpr == "kernels_ci" and collection_path.name.startswith("test_"):
        return collection_path.name != "test_smoke.py"


def pytest_configure(config):
    config.addinivalue_line("markers", "kernels_ci: the quick subset that kernel-builder runs")
    config.addinivalue_line("markers", "exhaustive: a slow variation of what another test checks")
    gc.set_threshold(50_000)  # With torch and transformers loaded, a full collection is slow.
    if hasattr(config, "workerinput"):
        # The other workers need the other cores, so a test and its child processes take one.
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"
        return  # An xdist worker inherits the environment.
    if not UNDER_BUILDER:
        variants = config.option.variants or fresh_build(config)
        os.environ["LOCAL_KERNELS"] = f"org/fused-activations={variants.resolve()}"
    os.environ.pop("FUSED_ACTIVATIONS_BACKEND", None)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Each of TRL's trainers would report to the Hub.
    # With these, the workers' malloc uses huge pages and keeps freed memory, which saves time.
    tunables = "hugetlb=1", f"top_pad={2**26}", f"mmap_threshold={2**30}"
    os.environ.setdefault("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{each}" for each in tunables))
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_finish():
    gc.freeze()  # Libraries call `gc.collect`, which need not visit the imported modules.
    atexit.register(gc.unfreeze)  # At exit, Triton would report frozen objects as leaks.


def fresh_build(config):
    from scripts.build import build

    directory = tempfile.TemporaryDirectory()
    config.add_cleanup(directory.cleanup)
    build(Path(directory.name))
    # `get_kernel` fails if it hashes a variant while another process writes bytecode there.
    compileall.compile_dir(directory.name, quiet=1)
    return Path(directory.name)


@pytest.fixture(autouse=True, scope="session")
def adjusted_interpreter():
    if HAS_TRITON and not (UNDER_BUILDER or torch.cuda.is_available()):
        import interpreter

        interpreter.speed_up()
        interpreter.pass_over_nan()


@pytest.fixture(autouse=True, scope="session")
def quick_seeding():
    """For each kind of device that is absent, `manual_seed` would format and keep a traceback."""
    for device in torch.cuda, torch.xpu, torch.mtia:
        if not device.is_available():
            device.manual_seed_all = lambda seed: None


@pytest.fixture(autouse=True)
def no_batch_is_too_small(monkeypatch):
    """On a GPU, `fuse` would leave the tests' tiny MLPs without a gate to torch."""
    if torch.cuda.is_available() and not UNDER_BUILDER:
        from support import private

        monkeypatch.setattr(private("_host.devices"), "small_batch_limit", lambda device: 0)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def programs(request):
    """The numbers of the random programs to run, given how many are quick enough for CI."""
    return lambda quick: range(request.config.option.programs or quick)


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    """Runs the test with each backend forced. Parametrize it indirectly to pick one."""
    from support import fa

    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    with fa.use_backend(request.param):
        yield request.param


@pytest.fixture
def launches(monkeypatch):
    """Counts the launches of each kernel."""
    from support import forget_plans, private

    counts, launch = collections.Counter(), private("_runtime.launch").Launch
    run = launch.run

    def counting(self, inputs):
        counts[self._kernel.__name__] += 1
        return run(self, inputs)

    monkeypatch.setattr(launch, "run", counting)
    forget_plans()
    yield counts
    forget_plans()


@pytest.fixture
def short_tiles(monkeypatch):
    """keep="input" takes four tokens at a time."""
    from support import forget_plans, private

    monkeypatch.setattr(private("_mlp.tiles"), "TILE_TOKENS", 4)
    forget_plans()
    yield
    forget_plans()
