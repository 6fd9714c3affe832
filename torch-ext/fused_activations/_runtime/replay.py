"""Records the launches that a function makes, and from then on repeats just those.

Within one state, a forward or a backward takes the same branches on every call. On a few hundred
tokens those branches take longer than the GPU does. So the first call is recorded as flat code:

    def replay(arguments):
        (t0, t1, t2) = arguments
        t3 = linear(t0, t1, None)
        t4 = linear(t0, t2, None)
        (t5,) = activation((t3, t4))
        del t3, t4
        return t5

The function must not pass torch a number that depends on the tokens, and must have no effect but
through torch's operations and its steps.
"""

from __future__ import annotations

import re
from typing import Any, Callable

from torch import Tensor
from torch.overrides import TorchFunctionMode


class _Recorder(TorchFunctionMode):
    """It stands for the function's `Steps`, each of which it records as a single call."""

    def __init__(self, steps: Any) -> None:
        super().__init__()
        self._steps = steps
        self.constants: dict[str, Any] = {}
        self.lines: list[str] = []
        self._names: dict[int, str] = {}  # By id. A new tensor takes over a freed one's entry.
        self.count = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._steps, name)

    def __getitem__(self, key: tuple[Any, ...]) -> Callable[..., Any]:
        # The step is looked up again after its first run, by when it is bound.
        return lambda tensors: self._as_one_call(lambda: self._steps[key], tensors)

    def unrecorded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._as_one_call(lambda: function, *arguments)

    def _as_one_call(self, find: Callable[[], Any], *arguments: Any) -> Any:
        # The step runs outside this mode, as in a replay. Under a mode, a function such as F.silu
        # calls itself again by name, and so would reach a user's patch of it.
        self.__exit__(None, None, None)
        try:
            results = find()(*arguments)
        finally:
            self.__enter__()
        self._note(find(), arguments, {}, results)
        return results

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        results = function(*args, **(kwargs or {}))
        if _tensors_in(results):
            self._note(function, args, kwargs or {}, results)
        return results

    def _note(self, function: Any, args: Any, kwargs: dict[str, Any], results: Any) -> None:
        given = [*map(self.text, args), *[f"{key}={self.text(x)}" for key, x in kwargs.items()]]
        call = f"{self.text(function)}({', '.join(given)})"
        self.lines.append(f"{self.targets(results)} = {call}")

    def text(self, value: Any) -> str:
        """The source for a value."""
        if type(value) in (tuple, list):
            return f"({''.join([f'{self.text(item)}, ' for item in value])})"
        if isinstance(value, Tensor):
            return self._names[id(value)]
        if value is None:
            return "None"
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def targets(self, value: Any) -> str:
        """The source that assigns a value, and gives each tensor in it a new name."""
        if type(value) in (tuple, list):
            return f"({''.join([f'{self.targets(item)}, ' for item in value])})"
        if not isinstance(value, Tensor):
            return "_"
        self._names[id(value)], self.count = f"t{self.count}", self.count + 1
        return self._names[id(value)]


def _tensors_in(value: Any) -> list[Tensor]:
    if type(value) in (tuple, list):
        return [x for item in value for x in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def replayed(function: Callable[..., Any], steps: Any, *options: Any) -> Callable[[Any], Any]:
    """`function(steps, *options, arguments)`, whose arguments and results are tensors in tuples."""
    constants: dict[str, Any] = {}

    def record(arguments: Any) -> Any:
        tensors = _tensors_in(arguments)
        if len(set(map(id, tensors))) < len(tensors):  # A later call may not repeat that tensor.
            return function(steps, *options, arguments)
        recorder = _Recorder(steps)
        first = f"{recorder.targets(arguments)} = arguments"
        with recorder:
            results = function(recorder, *options, arguments)
        lines = [first, *recorder.lines, f"return {recorder.text(results)}"]
        constants.update(recorder.constants)
        replay.__code__ = _define(_with_deletions(lines, len(tensors)), constants).__code__
        return results

    # Callers hold on to this function, so the record replaces its code.
    constants["record"] = record
    replay = _define(["return record(arguments)"], constants)
    return replay


def _with_deletions(lines: list[str], given: int) -> list[str]:
    """Each tensor but the `given` first ones is freed after the last line that has it."""
    last = {name: i for i, line in enumerate(lines) for name in re.findall(r"\bt\d+", line)}
    body = []
    for i, line in enumerate(lines[:-1]):
        body += [
            line,
            *[f"del {name}" for name in last if last[name] == i and int(name[1:]) >= given],
        ]
    return [*body, lines[-1]]


def _define(body: list[str], constants: dict[str, Any]) -> Any:
    defined: dict[str, Any] = {}
    text = "\n    ".join(["def replay(arguments):", *body])
    exec(compile(text, "<fused-activations>", "exec"), constants, defined)
    return defined["replay"]
