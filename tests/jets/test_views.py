"""Views, copies and writes in place, which must alias as they do for tensors."""

import random

import pytest
import torch
import torch.nn.functional as F
from jet_checks import assert_right, points
from pinns import nested_hessian

from support import DEVICE, exhaustive, fa

pytestmark = pytest.mark.filterwarnings("ignore:fused-activations has no rule")

COUNT = 5  # No other size is 5, or a multiple of it, so the points' axis is known by its size.
NAMES = {"torch": torch, "F": F, "device": DEVICE}
UNKNOWN_STRIDES = "do not know the strides"

# Each is written to, and then both it and h are read. h is [COUNT, 2, 3].
TAKEN = """
h[:, :1].contiguous()
h.contiguous()
h.mT.contiguous()
h.mT.contiguous().mT
h.reshape(-1, 6)
h[..., :2].reshape(-1, 4)
h.mT.reshape(-1, 6)
h[:, :1].flatten(1)
h[..., 1:].flatten(1)
h[..., 1:].reshape_as(h[:, :, :2].flatten(1))
h.ravel().view(-1, 6)
h.view(-1, 6)[:, ::2]
h.narrow(2, 1, 2)
h.select(1, 0)
h.transpose(0, 2).permute(2, 1, 0)
h.unsqueeze(1)
h[:, [0, 1]]
h.to(h.dtype)
h.to(h.dtype, copy=True)
h.to(h.dtype, False, True)
h.to(device).double().type_as(h)
h.mT.to(memory_format=torch.contiguous_format)
h.to(memory_format=torch.contiguous_format)
h.clone()
h * 1
+h
F.dropout(h, training=False)
torch.einsum("nij->nji", h)
torch.einsum("nij->ni", h)
torch.reshape(input=h, shape=(-1, 6))
h.diagonal(0, 1, 2)
h.swapaxes(1, 2)
h.unfold(2, 1, 2)
h.tensor_split(2, 2)[1]
torch.atleast_2d(h)
h.real
h.view(-1, 1, 6).squeeze_(1)
h[...].swapaxes_(1, 2)
h if h[:, :1].is_contiguous() else h.clone()
""".strip().splitlines()


def model_of(lines):
    namespace = dict(NAMES)
    exec("\n    ".join(["def model(x):", *lines]), namespace)
    return namespace["model"]


@pytest.mark.parametrize("written", ["t", exhaustive("h")])
@pytest.mark.parametrize("taken", TAKEN)
def test_a_write_shows_wherever_the_memory_is_shared(taken, written):
    lines = ["h = torch.cat([x, x * x], 1).view(-1, 2, 3) + 1", f"t = {taken}", f"{written} *= 2"]
    lines += ["return torch.cat([h.flatten(1), t.flatten(1)], 1).sin()"]
    assert_right(model_of(lines), points(COUNT, 3))


@pytest.mark.parametrize("is_slice", [False, True])
@pytest.mark.parametrize("taken", ["x[:, :1]", "x"])
def test_a_contiguous_copy_of_the_points_themselves(taken, is_slice):
    model = model_of([f"t = {taken}.contiguous()", "t *= 2", "return x[:, :1] ** 2"])
    x = points(COUNT, 4)[:, :3] if is_slice else points(COUNT, 3)
    second = 8.0 if taken == "x" and not is_slice else 2.0
    assert fa.laplacian(model, x)[2].flatten().tolist() == [second] * COUNT


WRITES = {
    "an operator without a rule": ["a = h", "h %= 0.7", "return a + x"],
    "a detached value sees it": ["d = h.detach()[:, :1]", "h += x", "return h * d"],
    "so does one from no_grad": [
        "with torch.no_grad(): d = h[:, :1].detach()",
        "h += x",
        "return h * d",
    ],
    "by its own detached value": ["h -= h.detach()", "return h.exp()"],
    "into zeros, through a view": ["z = torch.zeros_like(h)", "z.T[1] = h[:, 0]", "return z.sin()"],
}


@pytest.mark.parametrize("name", WRITES)
def test_other_writes(name):
    assert_right(model_of(["h = x.sin()", *WRITES[name]]), points(COUNT, 3))


def test_strides_that_are_not_known_give_an_error_only_where_they_matter():
    lines = ["h = x.T.sin()", "t = h.contiguous()", "t *= 2"]
    assert_right(model_of([*lines, "return t.T"]), points(COUNT, 3))
    with pytest.raises(RuntimeError, match=f"contiguous has made a copy.*{UNKNOWN_STRIDES}"):
        fa.laplacian(model_of([*lines, "return h.T"]), points(COUNT, 3))


def random_step(rng, values):
    """A line that may or may not work on these tensors. It never mixes the points."""
    name = rng.choice(list(values))
    shape = list(values[name].shape)
    axis = shape.index(COUNT)
    dim = rng.choice([d for d in range(len(shape)) if d != axis] or [None])
    alike = [other for other, y in values.items() if y.shape == values[name].shape]
    other, index = (
        rng.choice(alike),
        ":, " * (dim or 0) + rng.choice([":1", "1:", "::2", "0", "[0]"]),
    )
    order = rng.sample(range(len(shape)), len(shape))
    merged = [*shape[:axis], COUNT, -1] if rng.random() < 0.5 else [-1, COUNT, *shape[axis + 1 :]]
    taken = [f"permute({order})"] * 2 + ["contiguous()"] * 3 + ["clone()", "unsqueeze(-1)"]
    taken += [f"reshape({merged})"] * 3 + [f"view({merged})", "squeeze()", "double()"]
    taken += ["to(torch.float64, copy=True)", "sin()", "mul(1.5)", f"add({other})"]
    taken += [f"mul({other}.detach())", f"where({other} > 0, 0.5)", "swapaxes(0, -1)", "atan()"]
    lines = [f"new = {name}.{call}" for call in taken]
    lines += [f"{name} *= 1.5", f"{name} += {other}.cos()", f"{name}.tanh_()"] * 3
    lines += [f"{name}.copy_({other}.sin())", f"{name}.mul_({other}.clone())", f"{name}.t_()"]
    if dim is not None:
        lines += [f"new = {name}[{index}]"] * 5 + [f"new = {name}.narrow({dim}, 0, 1)"]
        lines += [f"new = {name}.{call}({dim})" for call in ("flip", "cumsum", "sum", "softmax")]
        lines += [f"new = torch.cat([{name}, {other}], {dim})", f"{name}[{index}] = 0.5"]
        lines += [f"{name}[{index}] += {other}[{index}].sin()", f"{name}[{index}] *= 2"]
    if axis != len(shape) - 1:
        lines += [f"new = {name} @ torch.ones({shape[-1]}, 2, dtype=x.dtype, device=device)"]
    return rng.choice(lines).replace("new", f"v{len(values)}")


def random_network(rng, x):
    """Its lines are kept if they work on tensors, under autograd."""
    lines = ["v0 = torch.cat([x, x * x], 1).view(-1, 2, 3) + 1"]

    def values_after(lines):
        found = model_of([*lines, "return locals()"])(x.clone().requires_grad_())
        values = {name: y for name, y in found.items() if name != "x"}
        torch.autograd.grad(sum(y.sum() for y in values.values()), found["x"])
        return values

    values = values_after(lines)
    for _ in range(12):
        try:
            longer = values_after([*lines, line := random_step(rng, values)])
        except (RuntimeError, IndexError):
            continue
        if all(0 < y.numel() < 200 and y.numel() % COUNT**2 for y in longer.values()):
            lines, values = [*lines, line], longer
    read = rng.sample(list(values), min(3, len(values)))
    rows = [f"{v}.movedim({values[v].shape.index(COUNT)}, 0).reshape({COUNT}, -1)" for v in read]
    return [*lines, f"return torch.cat([{', '.join(rows)}], 1).sin().sum(1, keepdim=True)"]


@pytest.mark.parametrize("seed", range(4))
def test_random_networks_of_views_copies_and_writes(programs, seed):
    numbers, refused = programs(25), 0
    for number in numbers:
        x = points(COUNT, 3).sin()  # Far out, autograd's own tanh loses its digits.
        lines = random_network(random.Random(f"{seed} {number}"), x)
        model = model_of(lines)
        try:
            assert_right(model, x, ["laplacian", "hessian"][number % 2])
            with torch.no_grad():
                actual = fa.hessian(model, x)
            torch.testing.assert_close(actual, nested_hessian(model, x))
        except Exception as error:
            assert UNKNOWN_STRIDES in str(error), "\n".join([*lines, repr(error)])
            refused += 1
    assert refused <= len(numbers) / 10
