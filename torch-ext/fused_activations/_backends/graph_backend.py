"""Stands for another backend while torch.compile traces, and puts its launches into the graph."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from .._cache import recall, remember
from .._constants import flattened, read, written
from .._forms import BOTH, Form
from .._ops import add_op_namespace_prefix, ops
from .._signature import signature
from .._spec import JetSpec, Scaling, Spec
from . import (
    Gradients,
    Inputs,
    Run,
    named_backend,
    prepared,
    product_dtype,
    torch_backend,
    torch_fp8,
)
from .torch_operands import halves


class GraphBackend:
    """The torch backend's expressions are left for the compiler to fuse.

    The exceptions save memory. If the compiler could see into a recomputed product or an FP8 copy,
    it would keep the forward product or the original instead.
    """

    RECOMPUTES = True

    def __init__(self, name: str) -> None:
        self.NAME = name

    def prepare(self, spec: Spec, form: Form, tensors: Inputs) -> Run:
        if form.kind == BOTH:  # An operation in a graph does not write over its input.
            *gradients, value = form.results
            form = form._replace(results=(*gradients, value and value._replace(like=None)))
        elif self.NAME == "torch":
            return partial(torch_backend.traced, spec, form)
        return partial(_with_gaps, self._record("prepare", spec, form), form)

    def prepare_jet(self, spec: JetSpec, backward: bool, tensors: Inputs) -> Run:
        if self.NAME == "torch":
            return torch_backend.prepare_jet(spec, backward, tensors)
        return self._record("prepare_jet", spec, backward)

    def prepare_fp8(self, spec: Spec, scaling: Scaling, tensors: Inputs) -> Run:
        if self.NAME == "torch":
            return torch_backend.prepare_fp8(spec, scaling, tensors)
        return self._record("prepare_fp8", spec, scaling)

    def prepare_cache(self, restoring: bool, tensors: Inputs) -> Run:
        return self._record("prepare_cache", restoring)

    def _record(self, method: str, *details: object) -> Run:
        """The task says everything, since another process may take the graph from a cache."""
        task = written(flattened((self.NAME, method, details)))
        return lambda tensors: tuple(ops.launch.default([x.detach() for x in tensors], task))


def _with_gaps(run: Run, form: Form, tensors: Inputs) -> Gradients:
    return form.with_gaps(run(tensors))


def _launch(given: list[Tensor], task: str) -> list[Tensor]:
    tensors = tuple(given)
    key = (task, signature(tensors))
    known = recall(key)
    if known is None:
        name, method, details = read(task)
        promised = [y.stride() for y in _results(given, task)]
        known = prepared(getattr(named_backend(name), method), details, tensors), promised
        if not isinstance(key[1], str):
            remember(key, known)
    run, promised = known
    return list(map(_with_strides, [y for y in run(tensors) if y is not None], promised))


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A backend may lay a result out otherwise than `_results`, if the inputs disagree."""
    if x.stride() == strides:
        return x
    if all(a == b or size < 2 for a, b, size in zip(x.stride(), strides, x.shape)):
        return x.as_strided(x.shape, strides).detach()
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _results(tensors: list[Tensor], task: str) -> list[Tensor]:
    """Empty ones, from sizes that may be symbolic."""
    _, method, details = read(task)
    x = tensors[0]
    if method == "prepare":
        spec, form = details
        model = halves(spec, x)[0] if spec.layout else torch.broadcast_tensors(*tensors)[0]
        value = partial(torch.empty_like, model, dtype=product_dtype(form, tuple(tensors)))
        likes = [result.like for result in form.results if result]
        return [value() if like is None else torch.empty_like(tensors[like]) for like in likes]
    if method == "prepare_fp8":
        layouts = torch_fp8.output_layouts(details[1], tuple(tensors))
    elif method == "prepare_cache" and len(tensors) == 1:
        layouts = torch_fp8.cache_layouts(x)
    else:  # A jet, or a restored tensor, which has its scales' dtype.
        return [x.new_empty(x.shape, dtype=(x if method == "prepare_jet" else tensors[1]).dtype)]
    return [x.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts]


# Two copies of one build share a namespace, and then the first one's operation serves both.
if not hasattr(ops, "launch"):
    torch.library.define(
        add_op_namespace_prefix("launch"),
        "(Tensor[] tensors, str task) -> Tensor[]",
        tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
    )
    torch.library.impl(add_op_namespace_prefix("launch"), "default", _launch)
    torch.library.register_fake(add_op_namespace_prefix("launch"), _results)
