"""Adjustments to Triton's interpreter."""

import dataclasses
import functools
import operator

import numpy as np

# Triton's functions that give operands a common type, and how many each takes. Releases differ.
_CONVERSIONS = {
    "binary_op_type_checking_impl": 2,
    "ternary_op_type_checking_impl": 3,
    "broadcast_impl_value": 2,
}


def pass_over_nan():
    """Make `tl.minimum` and `tl.maximum` ignore a NaN, as on a GPU. Older releases return it."""
    from triton.runtime.interpreter import InterpreterBuilder

    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)


@functools.cache
def speed_up():
    """Make it several times as fast, without changing what it computes."""
    import triton.language as tl
    from triton.runtime import interpreter

    # It patches `tl` at a launch, and again at each call within. Once is enough for our kernels.
    # Its own functions, such as `tl.sum`, use `tl.core`, which only a call of theirs patches.
    ordinary = interpreter.InterpretedFunction.__call__

    def call(self, *args, **kwargs):
        module = self.fn.__module__
        is_ready = module == "triton.language.standard" and not tl.core.is_builtin(tl.core.full)
        if is_ready or "._kernels." in module:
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
    _remember_types()

    # It promotes and broadcasts the operands of each operation, even if they are alike.
    semantic = interpreter.interpreter_semantic
    for name, operands in _CONVERSIONS.items():
        if hasattr(semantic, name):
            setattr(semantic, name, _remembering(getattr(semantic, name), operands))


def _remembering(convert, count):
    """Spare `convert` the calls in which it has left the tensors alone, and only made constants."""
    known = {}

    def converted(*args, **kwargs):
        operands = args[:count]
        key = (
            *[getattr(x, "kind", None) or repr(x) for x in operands],
            *args[count:],
            *kwargs.items(),
        )
        if constants := known.get(key):
            return tuple([x if made is None else made for x, made in zip(operands, constants)])
        results = convert(*args, **kwargs)
        if all(x is y or type(x) in (int, float) for x, y in zip(operands, results)):
            known[key] = [None if x is y else y for x, y in zip(operands, results)]
        return results

    return converted


def _remember_types():
    """Triton builds a block type for each result. Make equal types share one `__dict__`."""
    import triton.language as tl

    new_type, new_tensor, states = tl.block_type.__init__, tl.tensor.__init__, {}

    def make_type(self, element_ty, shape):
        key = (element_ty.name, *map(operator.index, shape))
        if key not in states:
            new_type(self, element_ty, shape)
        self.__dict__ = states.setdefault(key, vars(self))

    def make_tensor(self, handle, type):
        if not hasattr(type, "tensor_state"):
            new_tensor(self, None, type)
            type.tensor_state = {**vars(self), "kind": str(type)}
        self.__dict__ = {**type.tensor_state, "handle": handle}

    tl.block_type.__init__, tl.tensor.__init__ = make_type, make_tensor
