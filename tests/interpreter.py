"""Adjustments to Triton's interpreter."""

import dataclasses
import functools

import numpy as np


def pass_over_nan():
    """On a GPU, `tl.minimum` and `tl.maximum` do that. Older interpreters return the NaN."""
    from triton.runtime.interpreter import InterpreterBuilder

    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)


@functools.cache
def speed_up():
    """Make it about three times as fast, without changing what it computes."""
    from triton.runtime import interpreter

    # It patches `tl` at a launch, and again at each call within. Once is enough for our kernels.
    ordinary = interpreter.InterpretedFunction.__call__

    def call(self, *args, **kwargs):
        if "._kernels." in self.fn.__module__:
            return self.rewrite()(*args, **kwargs)
        return ordinary(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call

    # It checks each integer operation for overflow, and discards the answer unless debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It builds a table of dtypes for each operation.
    look_up, known = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype):
        name = dtype.scalar.name
        if name not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_dtype
