"""Compares `partials`, `laplacian` and `hessian` with nested autograd, in float64."""

from unittest import mock

import torch
from pinns import nested_hessian, nested_partials

from support import DEVICE, fa, randn

OPERATORS = ["laplacian", "dims", "diagonal", "matrix", "hessian", "partials"]


def points(*shape):
    return randn(*(shape or (5, 3)), dtype=torch.float64)


def on_device(model):
    return model.to(DEVICE, torch.float64)


def layer_norm(x, shape, weight, bias, eps=1e-5):
    """`F.layer_norm` over one dimension. torch's own has wrong derivatives from the third on."""
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias


def with_gradients(results, sources):
    loss = sum((result / (1 + result.detach().abs().sum()) + 0.5).sin().sum() for result in results)
    return [*results, *torch.autograd.grad(loss, sources, materialize_grads=True)]


def assert_partials_right(model, x, requests, sources=(), plain=None, fa=fa):
    """The results, and their gradients by x, the parameters and `sources`."""
    sources = [x.requires_grad_(), *sources, *trained(model)]
    with mock.patch("torch.nn.functional.layer_norm", layer_norm):
        expected = with_gradients(nested_partials(plain or model, x, requests), sources)
    actual = with_gradients(fa.partials(model, x, requests), sources)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-11)


def trained(model):
    return [p for p in getattr(model, "parameters", list)() if p.requires_grad]


def assert_right(model, x=None, operator="laplacian", sources=(), plain=None, fa=fa):
    """Values, operators, and gradients by x, the weights, the parameters and `sources`."""
    x = (points() if x is None else x).requires_grad_()
    count = x.shape[-1]
    if operator == "partials":  # The sum is collapsed to the third order, and leaves out a slope.
        by_point = points(*x.shape[:-1], 1)[..., 0].requires_grad_()
        plate = {(1, 1, 1, 1): by_point, (1, 1, 2, 2): 2, (2, 2, 2, 2): -1, (0,): 3, (1, 2): 0.5}
        return assert_partials_right(model, x, [(2,), plate], [by_point, *sources], plain, fa)
    sources = [x, *sources, *trained(model)]
    with mock.patch("torch.nn.functional.layer_norm", layer_norm):
        value, jacobian, hessian = nested_hessian(plain or model, x)
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)
    if operator == "hessian":
        actual, second = fa.hessian(model, x), hessian
    elif operator == "laplacian":
        actual, second = fa.laplacian(model, x), diagonal.sum(-1)
    elif operator == "dims":
        actual, second = fa.laplacian(model, x, range(1, count)), diagonal[..., 1:].sum(-1)
    else:
        weights = points(*[count] * (1 + (operator == "matrix"))).requires_grad_()
        actual = fa.laplacian(model, x, weights=weights)
        second = (diagonal * weights if weights.dim() == 1 else (hessian * weights).sum(-1)).sum(-1)
        sources.append(weights)
    expected = with_gradients([value, jacobian, second], sources)
    torch.testing.assert_close(with_gradients(actual, sources), expected, rtol=1e-10, atol=1e-11)
