"""Each public name documents its arguments and what it saves, and has an example that works."""

import doctest
import inspect
import re

import pytest
import torch
from torch import nn

from support import fa

PUBLIC = {
    f"{prefix}{name}": getattr(module, name)
    for prefix, module in (("", fa), ("te.", fa.te), ("layers.", fa.layers))
    for name in module.__all__
}


def arguments(public):
    if inspect.ismodule(public):
        return set()
    takes_input = issubclass(public, torch.autograd.Function) if inspect.isclass(public) else False
    described = public.forward if takes_input or hasattr(public, "has_backward") else public
    return set(inspect.signature(described).parameters) - {"ctx", "self"}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring(name):
    text = PUBLIC[name].__doc__
    assert set(re.findall(r"^ +(\w+): ", text, re.MULTILINE)) == arguments(PUBLIC[name])
    assert name == "Report" or re.search(r"\bsave[sd]?\b", text)
    names = {"fa": fa, "torch": torch, "nn": nn}
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
