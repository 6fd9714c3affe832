"""Sees that transformers' Conv1D, which GPT-2 uses, is a linear layer with a transposed weight."""

from __future__ import annotations

from .symbols import Slot, Step


def operands_of_conv1d(steps: list[Step], start: int) -> tuple[Slot, int, int] | None:
    """If the steps from `start` on are exactly these, the input and the weight's and bias's steps.

    shape = x.size()[:-1] + (outputs,)
    torch.addmm(bias, x.view(-1, x.size(-1)), weight).view(shape)
    """
    own = steps[start:]
    if len(own) != 9 or not own[0].args or own[2].op != "add":
        return None
    x, outputs = own[0].args[0], own[2].args[1]
    size, leading, shape, bias, last, rows, weight, product, _ = map(Slot, range(start, len(steps)))
    expected = [
        ("size", (x,)),
        ("getitem", (size, slice(None, -1))),
        ("add", (leading, outputs)),
        ("tensor", ()),
        ("size", (x, -1)),
        ("view", (x, -1, last)),
        ("tensor", ()),
        ("addmm", (bias, rows, weight)),
        ("view", (product, shape)),
    ]
    is_plain = not any(step.kwargs or step.mutates for step in own)
    has_one_size = type(outputs) is tuple and [*map(type, outputs)] == [int]
    matches = is_plain and has_one_size and [(step.op, step.args) for step in own] == expected
    return (x, weight.step, bias.step) if matches else None
