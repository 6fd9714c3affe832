"""Problems written as DeepXDE's users write them. Import this once DDE_BACKEND is pytorch."""

import math

import deepxde as dde
import numpy as np
import torch


def on_boundary(x, is_on_it):
    return is_on_it


def initially(x, is_initial):
    return is_initial


def strip():
    return dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))


def evolving(equation, points, *observations):
    """A sine that is held at both ends. A point is (x, t)."""
    geometry = strip()
    conditions = [
        dde.icbc.DirichletBC(geometry, lambda x: 0, on_boundary),
        dde.icbc.IC(geometry, lambda x: -np.sin(np.pi * x[:, :1]), initially),
        *observations,
    ]
    edges = {"num_boundary": points // 16, "num_initial": points // 16}
    return dde.data.TimePDE(geometry, equation, conditions, points - points // 8, **edges)


def burgers(points):
    def equation(x, u):
        u_x, u_t = dde.grad.jacobian(u, x, i=0, j=0), dde.grad.jacobian(u, x, i=0, j=1)
        return u_t + u * u_x - 0.01 / math.pi * dde.grad.hessian(u, x, i=0, j=0)

    return evolving(equation, points), 1, []


def kuramoto_sivashinsky(points):
    def equation(x, u):
        u_x, u_t = dde.grad.jacobian(u, x, j=0), dde.grad.jacobian(u, x, j=1)
        u_xx = dde.grad.hessian(u, x)
        return u_t + u * u_x + u_xx + dde.grad.hessian(u_xx, x)

    return evolving(equation, points), 1, []


def unknown_diffusivity(points):
    diffusivity = dde.Variable(2.0)

    def equation(x, u):
        return dde.grad.jacobian(u, x, j=1) - diffusivity * dde.grad.hessian(u, x)

    seen = np.stack([np.linspace(-1, 1, 6), np.full(6, 0.5)], 1)
    values = -np.sin(np.pi * seen[:, :1]) * math.exp(-0.05 * math.pi**2)
    return evolving(equation, points, dde.icbc.PointSetBC(seen, values)), 1, [diffusivity]


def kovasznay(points):
    viscosity = 1 / 20
    rate = 0.5 / viscosity - math.sqrt(0.25 / viscosity**2 + 4 * math.pi**2)

    def equation(x, flow):
        def slope(k, j):
            return dde.grad.jacobian(flow, x, i=k, j=j)

        def momentum(k):
            diffusion = sum(dde.grad.hessian(flow, x, component=k, i=j, j=j) for j in (0, 1))
            advection = flow[:, :1] * slope(k, 0) + flow[:, 1:2] * slope(k, 1)
            return advection + slope(2, k) - viscosity * diffusion

        return [momentum(0), momentum(1), slope(0, 0) + slope(1, 1)]

    exact = [
        lambda x: 1 - np.exp(rate * x[:, :1]) * np.cos(2 * np.pi * x[:, 1:]),
        lambda x: rate / (2 * np.pi) * np.exp(rate * x[:, :1]) * np.sin(2 * np.pi * x[:, 1:]),
        lambda x: 0.5 - 0.5 * np.exp(2 * rate * x[:, :1]),
    ]
    box = dde.geometry.Rectangle([-0.5, -0.5], [1, 1.5])
    conditions = [dde.icbc.DirichletBC(box, f, on_boundary, k) for k, f in enumerate(exact)]
    return dde.data.PDE(box, equation, conditions, points - points // 8, points // 32), 3, []


def euler_beam(points):
    """A cantilever under a uniform load."""

    def moment(x, w, *unused):
        return dde.grad.hessian(w, x)

    def shear(x, w, *unused):
        return dde.grad.jacobian(moment(x, w), x)

    def at(end):
        return lambda x, is_on_it: is_on_it and dde.utils.isclose(x[0], end)

    beam = dde.geometry.Interval(0, 1)
    conditions = [
        dde.icbc.DirichletBC(beam, lambda x: 0, at(0)),
        dde.icbc.NeumannBC(beam, lambda x: 0, at(0)),
        dde.icbc.OperatorBC(beam, moment, at(1)),
        dde.icbc.OperatorBC(beam, shear, at(1)),
    ]
    equation = lambda x, w: dde.grad.hessian(moment(x, w), x) + 1  # noqa: E731
    return dde.data.PDE(beam, equation, conditions, points - 6, 2), 1, []


def model_of(problem, points, width, depth):
    """The same model on every call, and its unknown constants."""
    dde.config.set_random_seed(0)
    torch.manual_seed(0)
    data, outputs, unknowns = problem(points)
    net = dde.nn.FNN([data.geom.dim, *[width] * depth, outputs], "tanh", "Glorot normal")
    return dde.Model(data, net), unknowns
