"""The usual physics-informed networks, written as their users would, and nested autograd."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn


def nested_hessian(model, x):
    """The value [..., O], the Jacobian [..., O, D] and the Hessian [..., O, D, D]."""

    def by_x(y):
        columns = [
            torch.autograd.grad(column.sum(), x, create_graph=True, materialize_grads=True)[0]
            if column.requires_grad
            else torch.zeros_like(x)
            for column in y.reshape(*x.shape[:-1], -1).unbind(-1)
        ]
        return torch.stack(columns, -2).reshape(*y.shape, x.shape[-1])

    x = x if x.requires_grad else x.detach().requires_grad_()
    value = model(x)
    jacobian = by_x(value)
    return value, jacobian, by_x(jacobian)


def nested_partials(model, x, requests):
    """What `partials` returns. A backward pass serves all outputs, which `mixture` then parts."""

    def gradient(y, by):
        if not y.requires_grad:
            return torch.zeros_like(by)
        return torch.autograd.grad(y.sum(), by, create_graph=True, materialize_grads=True)[0]

    x = x if x.requires_grad else x.detach().requires_grad_()
    value = model(x)
    mixture = torch.ones_like(value, requires_grad=True)
    gradients = cache(lambda index: gradient(mixed(index), x))

    def mixed(index):
        return gradients(index[:-1])[..., index[-1]] if index else (mixture * value).sum(-1)

    def answer(request):
        terms = request.items() if isinstance(request, dict) else [(request, 1)]
        return gradient(sum((c * mixed(index) for index, c in terms), x.new_zeros(())), mixture)

    return tuple(map(answer, requests))


def linears(*widths):
    return nn.ModuleList(map(nn.Linear, widths, widths[1:]))


class Plain(nn.Module):
    def __init__(self, inputs=3, width=6, depth=3, outputs=2, activation=torch.tanh):
        super().__init__()
        self.hidden, self.last = linears(inputs, *[width] * depth), nn.Linear(width, outputs)
        self.activation = activation

    def forward(self, x):
        for linear in self.hidden:
            x = self.activation(linear(x))
        return self.last(x)


class Siren(Plain):
    def __init__(self, inputs=3, width=6, depth=3, outputs=2):
        super().__init__(inputs, width, depth, outputs, lambda z: torch.sin(30 * z))
        for i, linear in enumerate(self.hidden):
            bound = math.sqrt(6 / width) / 30 if i else 1 / inputs
            nn.init.uniform_(linear.weight, -bound, bound)


class FourierFeatures(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.frequencies = nn.Parameter(0.3 * torch.randn(inputs, width // 2))

    def forward(self, x):
        phases = 2 * math.pi * x @ self.frequencies
        return torch.cat([torch.sin(phases), torch.cos(phases)], dim=-1)


def fourier():
    return nn.Sequential(FourierFeatures(3, 8), Plain(8))


class Modified(Plain):
    """Two encodings of the input are mixed into every layer (Wang, Teng and Perdikaris, 2021)."""

    def __init__(self, inputs=3, width=6, depth=3, outputs=2):
        super().__init__(inputs, width, depth, outputs)
        self.u, self.v = nn.Linear(inputs, width), nn.Linear(inputs, width)

    def forward(self, x):
        u, v = torch.tanh(self.u(x)), torch.tanh(self.v(x))
        for linear in self.hidden:
            z = torch.tanh(linear(x))
            x = (1 - z) * u + z * v
        return self.last(x)


class PirateNet(nn.Module):
    """Gated blocks of three layers, with learnt skips (Wang, Li, Chen and Perdikaris, 2024)."""

    def __init__(self, inputs=3, width=6, depth=6, outputs=2):
        super().__init__()
        self.embed, self.last = FourierFeatures(inputs, width), nn.Linear(width, outputs)
        self.u, self.v = linears(width, width, width)
        self.blocks = nn.ModuleList(linears(*[width] * 4) for _ in range(depth // 3))
        self.skips = nn.Parameter(torch.rand(depth // 3))

    def forward(self, x):
        x = self.embed(x)
        u, v = self.u(x).tanh(), self.v(x).tanh()
        for (first, second, third), alpha in zip(self.blocks, self.skips.unbind()):
            f = first(x).tanh()
            g = second(f * u + (1 - f) * v).tanh()
            h = third(g * u + (1 - g) * v).tanh()
            x = alpha * h + (1 - alpha) * x
        return self.last(x)


class HardConstraints(nn.Module):
    """It scales its input, and meets an initial and a boundary condition exactly."""

    def __init__(self):
        super().__init__()
        self.net = Plain()
        self.register_buffer("low", torch.tensor([-4.0, -3.0, -2.0]))

    def forward(self, x):
        t, space = x[..., :1], x[..., 1:]
        walls = (space[..., 0] * (1 - space[..., 0]) * torch.sin(math.pi * space[..., 1]))[
            ..., None
        ]
        free = self.net(2.0 * (x - self.low) / (5 - self.low) - 1.0)
        return torch.exp(-space.square().sum(-1, keepdim=True)) + t**2 * walls * free


class LearnableSlopes(Plain):
    """A slope for each layer, and Stan's factor for each neuron."""

    def __init__(self):
        super().__init__()
        self.slopes = nn.Parameter(torch.rand(3))
        self.betas = nn.Parameter(torch.rand(3, 6))

    def forward(self, x):
        for i, linear in enumerate(self.hidden):
            z = 2 * self.slopes[i] * linear(x)
            x = torch.tanh(z) * (1 + self.betas[i] * z)
        return self.last(x)


class DeepONet(nn.Module):
    """It has an output for each of four input functions."""

    def __init__(self):
        super().__init__()
        self.branch, self.trunk = Plain(7, outputs=5), Plain(outputs=5, activation=F.silu)
        self.bias = nn.Parameter(torch.randn(()))
        self.register_buffer("sensors", torch.randn(4, 7))

    def forward(self, x):
        products = torch.einsum("fp,...p->f...", self.branch(self.sensors), self.trunk(x))
        return products.movedim(0, -1) + self.bias


class Potential(nn.Module):
    """The energy of three atoms in a plane, from their distances. A point is a configuration."""

    coordinates = 6

    def __init__(self):
        super().__init__()
        self.filter, self.norm, self.energy = nn.Linear(4, 5), nn.LayerNorm(5), Plain(5, outputs=1)
        self.register_buffer("centres", torch.linspace(0, 3, 4))
        self.register_buffer("others", torch.tensor([[1, 2], [0, 2], [0, 1]]))

    def forward(self, x):
        atoms = x.reshape(-1, 3, 2)
        r = (atoms[:, :, None] - atoms[:, self.others]).norm(dim=-1, keepdim=True)
        cutoff = torch.where(r < 2, 0.5 * (torch.cos(math.pi * r / 2) + 1), 0.0)
        pairs = F.softplus(self.filter(torch.exp(-((r - self.centres) ** 2)))) * cutoff
        energies = self.energy(self.norm(pairs.sum(2))).sum(1) + (1 / r).mean((1, 2))
        return energies.view(*x.shape[:-1], 1)


NETWORKS = {
    "plain": Plain,
    "fourier": fourier,
    "siren": Siren,
    "modified": Modified,
    "piratenet": PirateNet,
    "hard constraints": HardConstraints,
    "learnable slopes": LearnableSlopes,
    "deeponet": DeepONet,
    "potential": Potential,
}
