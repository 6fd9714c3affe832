"""What the runtime does for any operation, shown with the one that docs/architecture.md adds."""

import re
from unittest import mock

import pytest
import torch
from kernels import get_local_kernel
from torch.fx.experimental.proxy_tensor import make_fx

from project import PACKAGE, copy_project
from scripts.build import build
from support import ROOT, compiled, falls_back, randn, value_and_grads


@pytest.fixture(scope="module")
def fa(tmp_path_factory):
    """A build with a new folder and a new export, and no other change."""
    root = copy_project(tmp_path_factory.mktemp("new_operation") / "project")
    guide = (ROOT / "docs/architecture.md").read_text("utf-8").partition("## Add an operation")[2]
    (root / PACKAGE / "_power").mkdir()
    (root / PACKAGE / "_power/__init__.py").write_text(
        re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], "utf-8"
    )
    with open(root / PACKAGE / "__init__.py", "a") as exports:
        exports.write("from ._power import power\n")
    build(root / "build", root)
    return get_local_kernel(root / "build")


@falls_back
def test_it_computes_in_every_mode(fa):
    def cube(x):
        return fa.power(x, 3)

    x = randn(5)
    for function in cube, compiled(cube), torch.vmap(cube), make_fx(cube)(x):
        torch.testing.assert_close(value_and_grads(function, [x]), [x**3, 3 * x**2])
    torch.testing.assert_close(torch.func.jacfwd(cube)(x).diag(), 3 * x**2)
    with pytest.raises(TypeError, match="x must be float16"):
        cube(x.long())


def test_it_is_checked_and_prepared_once_for_each_key(fa):
    operation, x = fa._power.POWER, randn(2, 7)
    with mock.patch.object(operation, "check", wraps=operation.check) as check:
        for _ in range(3):
            for y, exponent in (x, 2), (x.clone(), 2), (x.T, 2), (x.double(), 2), (x, 4):
                torch.testing.assert_close(fa.power(y, exponent), y**exponent)
    assert check.call_count == 4
