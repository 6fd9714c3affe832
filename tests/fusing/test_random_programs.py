"""Random programs give the same outputs, gradients and errors on a fused module and on its twin."""

import copy
import random
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kinds import IMPLEMENTATIONS, KINDS, built, call, lora_layers, with_lora
from reference import relative_error
from support import DEVICE, fa, randn, stops_fusing

pytestmark = stops_fusing

HOOKS = {
    "register_forward_hook": lambda module, args, out: 1.5 * out,
    "register_forward_pre_hook": lambda module, args: (0.5 * args[0], *args[1:]),
}


class Pass(NamedTuple):
    """A forward that awaits its backward."""

    out: torch.Tensor
    sources: dict


class Subject:
    """Each method is a step of a program, and returns what is to be compared."""

    def __init__(self, module):
        self.module, self.passes, self.handles = module, [], []

    def forward(self, seed, tokens, autocast, reentrant, records):
        torch.manual_seed(seed)
        x, index, weights = randn(tokens, 16), randn(tokens, 3).topk(2).indices, randn(tokens, 2)
        sources = {"x": x.requires_grad_(), "weights": weights.requires_grad_()}
        block = call if reentrant is None else partial(checkpoint, call, use_reentrant=reentrant)
        with torch.autocast(DEVICE, torch.float16, autocast), torch.set_grad_enabled(records):
            for _ in range(2):
                x = x + block(self.module, x.sin(), index, weights)
        if records:
            self.passes.append(Pass(x, sources | dict(self.module.named_parameters())))
        return {"out": x.detach()}

    def backward(self, position, retains):
        out, sources = self.passes[position] if retains else self.passes.pop(position)
        for source in sources.values():
            source.grad = None
        out.backward(torch.arange(out.numel()).cos().view(out.shape).to(out), retain_graph=retains)
        return {name: x.grad for name, x in sources.items() if x.grad is not None}

    def step(self):
        """The gradients are made up, so that the twins keep the very same weights."""
        trained = [p for p in self.module.parameters() if p.requires_grad]
        for parameter in trained:
            parameter.grad = parameter.detach().cos()
        if trained:
            torch.optim.SGD(trained, 0.05).step()

    def replace_data(self, name):
        parameter = self.module.get_parameter(name)
        parameter.data = parameter.data.flip(-1)

    def train_parameter(self, name, trained):
        self.module.get_parameter(name).requires_grad_(trained)

    def train(self, mode):
        self.module.train(mode)

    def hook(self, name, kind):
        self.handles.append(getattr(self.module.get_submodule(name), kind)(HOOKS[kind]))

    def unhook(self):
        while self.handles:
            self.handles.pop().remove()

    def peft(self, layers, method, *arguments):
        for layer in lora_layers(self.module)[layers]:
            getattr(layer, method)(*arguments)


def random_module(rng):
    experts = [f"{model} {name}" for model in ("mixtral", "gpt-oss") for name in IMPLEMENTATIONS]
    module = built(kind := rng.choice([*KINDS, *experts, *["LoRA", "LoRA with dropout"] * 3]))
    if "gpt-oss" in kind:
        module.limit = 1e3  # Rounding could put a value on either side of a clamp.
    if kind.startswith("LoRA"):
        with_lora(module, "other", r=rng.choice([2, 8])).to(DEVICE)
        Subject(module).peft(slice(None), "set_adapter", "default")
    return kind, module


def random_step(rng, subject):
    module, either = subject.module, partial(rng.choice, [False, True])
    children = [name for name, child in module.named_modules() if not hasattr(child, "keys")]
    parameter = rng.choice([name for name, _ in module.named_parameters()])
    reentrant, records = rng.choice([None, None, False, False, True]), rng.random() < 0.85
    # A lone token's gradients can cancel, and leave only float16's rounding to compare.
    tokens, autocast = rng.choice([(1, False), (5, False), (40, False), (5, True), (40, True)])
    forward = ("forward", rng.randrange(99), tokens, autocast, reentrant, records)
    steps = [forward] * 4 + [("step",), ("replace_data", parameter), ("train", either())]
    steps += [("train_parameter", parameter, either()), ("unhook",)]
    steps += [("hook", rng.choice(children), rng.choice([*HOOKS]))]
    if subject.passes:
        steps += [("backward", rng.randrange(len(subject.passes)), rng.random() < 0.2)] * 5
    if lora_layers(module):
        layers = rng.choice([slice(None), slice(None), slice(1), slice(2, 3)])
        adapters = rng.choice(["default", "other", ["default", "other"]])
        switches = [("merge",), ("unmerge",), ("enable_adapters", either())]
        steps += [("peft", layers, *switch) for switch in (*switches, ("set_adapter", adapters))]
    return rng.choice(steps)


def outcome(subject, method, *arguments):
    try:
        return getattr(subject, method)(*arguments) or {}
    except RuntimeError as error:
        return error


def agree(actual, expected, tolerance):
    if not (isinstance(actual, dict) and isinstance(expected, dict)):
        return type(actual) is type(expected)
    return actual.keys() == expected.keys() and all(
        x.dtype is y.dtype and (torch.equal(x, y) or relative_error(x, y) < tolerance)
        for x, y in ((actual[name], expected[name]) for name in actual)
    )


class Reference(NamedTuple):
    gradients: dict  # As the unfused twin gives them straight after the forward.
    tolerance: float
    changes: list  # The steps since then, other than passes.


def run(rng, log):
    """Returns how many backward passes were compared."""
    kind, module = random_module(rng)
    plain, fused = Subject(copy.deepcopy(module)), Subject(module)
    assert fa.fuse(module).fused
    log.append(kind)
    references, compared = [], 0
    for _ in range(14):
        log.append(step := random_step(rng, plain))
        method, *arguments = step
        actual, expected = outcome(fused, *step), outcome(plain, *step)
        tolerance = 0.02 if method == "forward" and arguments[2] else 1e-4
        if method == "backward":
            position, retains = arguments
            right, tolerance, changes = (
                references[position] if retains else references.pop(position)
            )
            if isinstance(actual, dict):  # A parameter that has been frozen since gets none.
                right = {name: right[name] for name in actual.keys() & right.keys()}
            # A change can make torch raise, or lose the forward's gradient in silence. We may then
            # raise or give that gradient. After several changes, there is no right answer.
            is_safe = isinstance(actual, RuntimeError) or agree(actual, right, tolerance)
            # On experts, peft's backward has merged copies of the weights, and ours must have none.
            lacks_copy = kind.endswith("mm LoRA") and isinstance(actual, RuntimeError)
            lacks_copy &= any("merge" in str(change) or "step" in change for change in changes)
            if (
                lacks_copy
                or not agree(expected, right, tolerance)
                and (is_safe or len(changes) > 1)
            ):
                if any("merge" in change for change in changes):
                    break  # A recomputation that fails can leave peft's weights half unmerged.
                continue
            compared += isinstance(expected, dict)
        elif method != "forward":
            for reference in references:
                reference.changes.append(step)
        elif len(plain.passes) > len(references):
            plain.forward(*arguments)
            references.append(Reference(plain.backward(-1, False), tolerance, []))
        assert agree(actual, expected, tolerance), (actual, expected)
    return compared


@pytest.mark.filterwarnings("ignore:.*(merged|requires_grad=True|peft_config)")
@pytest.mark.parametrize("seed", range(4))
def test_random_programs(programs, seed):
    numbers, compared = programs(20), 0
    for number in numbers:
        try:
            compared += run(random.Random(f"{seed} {number}"), log := [])
        except Exception as error:
            raise AssertionError("\n".join(map(str, [f"program {number}:", *log]))) from error
    assert compared > len(numbers)
