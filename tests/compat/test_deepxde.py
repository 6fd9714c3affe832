"""`accelerate` on the real DeepXDE. Importing that changes torch's defaults for a whole process."""

import copy
import gc
import importlib.util
import sys
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from support import fa, in_fresh_process, one_warning, private

needs_deepxde = pytest.mark.skipif(
    not importlib.util.find_spec("deepxde"), reason="DeepXDE is not installed"
)


def trained(problem, accelerates, prepare=None, lbfgs=True):
    """The weights, the unknowns and the recorded losses after Adam and then L-BFGS."""
    import deepxde as dde
    import equations

    dde.config.set_default_float("float64")
    dde.optimizers.LBFGS_options.update(maxiter=8, iter_per_step=4)
    model, unknowns = equations.model_of(problem, 64, 8, 2)
    if prepare:
        prepare(model)
    if accelerates:
        fa.compat.deepxde.accelerate(model)
    model.compile("adam", lr=1e-2, external_trainable_variables=unknowns, verbose=0)
    model.train(4, verbose=0)
    if lbfgs:
        model.compile("L-BFGS", external_trainable_variables=unknowns, verbose=0)
        model.train(verbose=0)
    history = model.losshistory
    return model, [model.net.state_dict(), unknowns, history.loss_train, history.loss_test]


def assert_same_training(problem, **options):
    (_, expected), (model, actual) = (trained(problem, each, **options) for each in (False, True))
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-10)
    return model


def one_step(model):
    """The requests of each pass in a step, and how often it called autograd.grad."""
    module = private("compat.deepxde")
    with (
        mock.patch.object(module, "partials", wraps=module.partials) as passes,
        mock.patch("torch.autograd.grad", wraps=torch.autograd.grad) as grads,
    ):
        model.outputs_losses_train(model.data.train_x, None, None)
    return [sorted(call.args[2]) for call in passes.call_args_list], grads.call_count


def with_equation(equation, outputs=2):
    import equations

    return lambda points: (equations.evolving(equation, points), outputs, [])


def check_the_usual_problems():
    import equations

    for problem, indices in {
        equations.burgers: [(), (0,), (0, 0), (1,)],
        equations.kovasznay: [(), (0,), (0, 0), (1,), (1, 1)],
        equations.euler_beam: [(0,) * order for order in range(5)],
        equations.kuramoto_sivashinsky: [*[(0,) * order for order in range(5)], (1,)],
        equations.unknown_diffusivity: [(), (0,), (0, 0), (1,)],
    }.items():
        assert one_step(assert_same_training(problem)) == ([indices], 0)


def check_derivatives_of_expressions():
    import deepxde as dde

    jacobian, hessian = dde.grad.jacobian, dde.grad.hessian

    def equation(x, y):
        u, v = y[:, :1], y[:, 1:]
        flux = (1 + x[:, :1] ** 2) * v * jacobian(u, x, j=0)
        laplacian = hessian(u, x) + hessian(y, x, component=0, i=1, j=1)
        doubled = jacobian(y * 1, x, i=1, j=1).mul_(2)
        return [
            jacobian(flux, x, j=0) + hessian(laplacian, x) + jacobian(x.sin(), x, i=1, j=1),
            jacobian(jacobian(y, x, i=1), x, i=1, j=0) + jacobian(doubled, x, j=1),
            hessian(u * v.roll(1, 0), x, i=0, j=1),
        ]

    (indices,), _ = one_step(assert_same_training(with_equation(equation), lbfgs=False))
    assert (0, 0, 1, 1) in indices and (1, 1, 1) not in indices


def check_networks_with_state_and_a_later_derivative():
    import deepxde as dde

    calls = []

    def equation(x, y):
        calls.append(None)
        slope = dde.grad.jacobian(y, x, i=1, j=0)
        return dde.grad.hessian(slope, x, i=1) if len(calls) > 3 else slope

    def prepare(model):
        calls.clear()
        nn.utils.parametrizations.spectral_norm(model.net.linears[1])
        model.net.activation = nn.Sequential(nn.Tanh(), nn.Dropout(0.2))
        model.net.apply_output_transform(lambda x, y: x[:, 1:] * y)

    model = assert_same_training(with_equation(equation), prepare=prepare, lbfgs=False)
    assert one_step(model)[1] == 0


def check_what_is_left_to_deepxde():
    import deepxde as dde

    def fifth_order(x, y):
        return dde.grad.jacobian(dde.grad.hessian(dde.grad.hessian(y, x), x), x, j=0)

    def by_hand(x, y):
        return torch.autograd.grad(dde.grad.hessian(y, x).sum(), x, create_graph=True)[0]

    def with_batch_norm(model):
        model.net.activation = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(8), nn.Tanh())

    for reason, equation, prepare in [
        ("a derivative of order 5", fifth_order, None),
        ("call autograd themselves", by_hand, None),
        # torch 2.14 refuses to train on a second derivative through it.
        ("BatchNorm in training", lambda x, y: dde.grad.jacobian(y, x, j=0), with_batch_norm),
    ]:
        with one_warning(f"leaves this model's derivatives to DeepXDE: .*{reason}"):
            model = assert_same_training(with_equation(equation, 1), prepare=prepare, lbfgs=False)
        assert one_step(model)[0] == []


def check_that_errors_are_deepxdes_and_nothing_stays_changed():
    import deepxde as dde

    reverse, seen = dde.gradients.gradients_reverse, []
    before = reverse.jacobian, reverse.hessian

    def equation(x, y):
        seen.append(weakref.ref(x))
        return dde.grad.jacobian(y, x, i=0, j=2 if len(seen) > 10 else 0)

    model, _ = trained(with_equation(equation), True, lbfgs=False)
    gc.disable()
    model.train(0, verbose=0), fa.compat.deepxde.accelerate(model)
    assert seen[-1]() is None
    gc.enable()
    with pytest.raises(ValueError, match="j=2 is not valid"):
        model.train(9, verbose=0)
    assert (reverse.jacobian, reverse.hessian) == before
    assert "forward" not in vars(model.net) and "losses_train" not in vars(model.data)
    slopes = model.predict(model.data.train_x, operator=lambda x, y: dde.grad.jacobian(y, x, i=0))
    x = torch.as_tensor(model.data.train_x)
    torch.testing.assert_close(torch.as_tensor(slopes), fa.laplacian(model.net, x)[1][:, 0])


def check_unexpected_internals():
    import deepxde as dde
    import equations

    model, _ = equations.model_of(equations.burgers, 64, 8, 2)
    before = copy.copy(vars(model))
    for target, name, message in [
        (dde.gradients.gradients_reverse, "hessian", r"no gradients_reverse.hessian\(ys, xs, comp"),
        (dde.grad, "jacobian", "dde.grad.jacobian does not call gradients_reverse.jacobian"),
    ]:
        with mock.patch.object(target, name, lambda *args: None):  # noqa: SIM117
            with pytest.raises(RuntimeError, match=f"has changed nothing: .*{message}"):
                fa.compat.deepxde.accelerate(model)
    with mock.patch.object(dde.backend, "backend_name", "jax"):  # noqa: SIM117
        with pytest.raises(ValueError, match="backend must be pytorch, got jax"):
            fa.compat.deepxde.accelerate(model)
    assert vars(model) == before


@needs_deepxde
@in_fresh_process(DDE_BACKEND="pytorch")
def test_training_gives_the_same_weights():
    """The checks share a process, because DeepXDE takes seconds to import."""
    warnings.filterwarnings("error", "fused-activations")
    assert not [name for name in sys.modules if "deepxde" in name and name != __name__]
    check_the_usual_problems()
    check_derivatives_of_expressions()
    check_networks_with_state_and_a_later_derivative()
    check_what_is_left_to_deepxde()
    check_that_errors_are_deepxdes_and_nothing_stays_changed()
    check_unexpected_internals()


def test_only_a_model_is_accepted():
    with pytest.raises(TypeError, match="model must be a deepxde.Model, got Tanh"):
        fa.compat.deepxde.accelerate(nn.Tanh())
