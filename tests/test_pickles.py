"""Pickles that the wheel wrote keep opening, and new ones name only public modules.

tests/stored/ holds two files in format 1, both written by the wheel of commit c8fcb7f.
"""

import copy
import importlib.util
import io
import pickle
import pickletools
import sys
import typing

import pytest
import torch

from support import ROOT, assert_identical
from support import fa as build

STORED = ROOT / "tests/stored"
NAME = "fused_activations"


@pytest.fixture
def fa(monkeypatch):
    """The build, under the name that it has as a wheel, and imported only once a pickle asks."""

    class Finder:
        def find_spec(self, name, path, target=None):
            if name == NAME:
                return importlib.util.spec_from_file_location(NAME, build.__file__)

    monkeypatch.setattr(sys, "meta_path", [Finder(), *sys.meta_path])
    yield lambda: importlib.import_module(NAME)
    for name in [name for name in sys.modules if name.partition(".")[0] == NAME]:
        del sys.modules[name]


def public_objects(fa):
    modules = {"": fa, "te.": fa.te, "layers.": fa.layers}
    found = {f"{at}{name}": getattr(m, name) for at, m in modules.items() for name in m.__all__}
    return {name: value for name, value in found.items() if callable(value)}


def assert_computes_what_was_stored(fa, stored):
    x = stored["x"]
    # The stored results came from another processor, whose matrix products may round otherwise.
    torch.testing.assert_close(stored["model"](x), stored["y"], rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(fa.gated(x, 2 * x, stored["gating"]), stored["gated"])
    assert type(stored["report"]) is fa.Report and stored["report"].fused
    assert stored["function"] is fa.silu_mul and stored["Function"] is fa.SiLUMul


def test_a_stored_model_opens_and_computes_the_same_also_after_storing_it_again(fa):
    stored = torch.load(STORED / "c8fcb7f.pt", weights_only=False)
    assert_computes_what_was_stored(fa(), stored)
    again = io.BytesIO()
    torch.save(stored, again)
    assert f"{NAME}._".encode() not in again.getvalue()
    again.seek(0)
    assert_computes_what_was_stored(fa(), torch.load(again, weights_only=False))


def test_every_public_name_of_format_1_opens(fa):
    stored = pickle.loads((STORED / "c8fcb7f-names.pkl").read_bytes())
    assert len(stored) == 54
    assert stored == {name: public_objects(fa())[name] for name in stored}


def test_new_pickles_name_only_public_modules(fa):
    fa = fa()
    gating = fa.Gating("gelu", gate_clamp=(None, 7), up_offset=1)
    modules = [getattr(module, name)() for module in (fa.te, fa.layers) for name in module.__all__]
    values = [gating, fa.te.ClampedSwiGLU(2), fa.Activation("tanh"), fa.fuse(torch.nn.SiLU())]
    data = pickle.dumps([values, modules, public_objects(fa), fa.SiLUMul.apply], protocol=2)
    named = {arg.split()[0] for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name for name in named if NAME in name} == {NAME, f"{NAME}.te", f"{NAME}.layers"}

    x = torch.linspace(-9, 9, 8)
    for same, clamped, _, report in pickle.loads(data)[0], copy.deepcopy(values):
        assert (same, hash(same), clamped.clamp_value, report) == (
            gating,
            hash(gating),
            2,
            values[3],
        )
        assert_identical(fa.gated(x, x, same), fa.gated(x, x, gating))
        assert_identical(clamped(x.flip(0)), values[1](x.flip(0)))


def test_weights_only_loading_needs_only_the_public_classes(fa):
    fa, data = fa(), io.BytesIO()
    torch.save([fa.Gating(scale=2), fa.te.ClampedSwiGLU(3)], data)
    data.seek(0)
    with torch.serialization.safe_globals([fa.Gating, fa.te.ClampedSwiGLU]):
        gating, clamped = torch.load(data, weights_only=True)
    assert (gating, clamped.clamp_value) == (fa.Gating(scale=2), 3)


def test_the_dataclasses_type_hints_resolve_from_their_public_module():
    assert typing.get_type_hints(build.Gating)["scale"] is float
    assert typing.get_type_hints(build.Report)["fused"] == list[str]
