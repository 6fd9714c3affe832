"""Keeps pickles independent of the package's private layout.

A pickle names each class and function by its module. New ones name only public modules. Those in
format 1 name private modules that have since moved, so each old name is given a stand-in.
"""

import sys

from . import compat, layers
from ._core import spec

# All that a pickle could take from these is now in the package itself. `_fusing.fuse` and
# `_fusing.hub` are not listed, because they still exist and still have their names.
_FORMAT_1_MODULES = ("_dispatch", "_functional", "_functions", "_gating", "_laplacian", "_modules")


def register(package_name: str) -> None:
    package = sys.modules[package_name]
    for module in package, layers, compat.hub_activation, compat.liger:
        for name in module.__all__:
            if callable(public := getattr(module, name)):
                public.__module__ = module.__name__
    sys.modules.update({f"{package_name}.{name}": package for name in _FORMAT_1_MODULES})
    sys.modules[f"{package_name}._spec"] = spec
