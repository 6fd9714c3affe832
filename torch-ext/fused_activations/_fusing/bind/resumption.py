"""Finishes a call during which a child, or a hook on it, has changed what the method reads.

A program calls some children as modules, and then goes on with what it learnt before the call. So
it checks those facts again after each. If one has changed, the method is traced anew: each read
gives what it would have given at its own time, and the remaining steps run one by one, unfused.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..trace.facts import Access, Fact, FactKind, Finding, look_up
from ..trace.symbols import METADATA, Slot, Step, Unproven
from ..trace.tracing import Tracer

Reads = dict[tuple[int, Access, Any], tuple[Finding, Any]]  # By the parent's id, access and key.


def objects_among(facts: list[Fact]) -> list[int]:
    """The indices of the values that the facts do not hold, and so a program must note."""
    return [i for i, fact in enumerate(facts, 2) if fact.kind in (FactKind.OBJECT, FactKind.TENSOR)]


def resumer(function: Any, tracer: Tracer) -> Any:
    """The function that a program returns through, with the arguments of `_Resumption.finish`."""
    facts, excluded = tracer.facts, tracer.excluded

    def finish(module: nn.Module, objects: tuple[Any, ...], *state: Any) -> Tensor:
        try:
            return _Resumption(function, excluded, module, facts, objects).finish(*state)
        except Unproven as reason:
            raise RuntimeError(
                f"a child or a hook has changed a fused {type(module).__name__} during its call, "
                f"and the rest of its {function.__name__} {reason}. Pass it to fuse's `exclude`"
            ) from None

    def resume(*arguments: Any) -> Tensor:
        return (torch.compiler.disable(finish) if is_dynamo_compiling() else finish)(*arguments)

    return resume


class _Resumption:
    """`objects` has x, and then what `objects_among` the facts were when the call began."""

    def __init__(
        self,
        function: Any,
        excluded: tuple[str, ...],
        module: nn.Module,
        facts: list[Fact],
        objects: tuple[Any, ...],
    ) -> None:
        self._function, self._excluded, self._module = function, excluded, module
        noted = dict(zip(objects_among(facts), objects[1:]))
        self._values = [module, function]
        self._first: Reads = {}
        for index, ((parent, access, key), kind, value, registry) in enumerate(facts, 2):
            self._values.append(found := noted.get(index, value))
            self._first[id(self._values[parent]), access, key] = (kind, value, registry), found
        self._results: dict[int, Any] = {0: objects[0]}
        self._steps: list[Step] = []

    def finish(
        self, variables: dict[str, Any], last: int, calls: int, ways: tuple[bool, ...]
    ) -> Tensor:
        """The program has these variables after step `last`, that many calls and those branches."""
        known = {int(name[1:]): x for name, x in variables.items() if name[1:].isdigit()}
        self._results |= {index: x for index, x in known.items() if 0 < index <= last}
        history = [self._first] * calls
        paths = self._trace(history)
        while True:
            self._steps = next(path for path in paths if _ways(path)[: len(ways)] == ways)
            step = self._steps[last := last + 1]
            if step.op == "return":
                return self._evaluate(step.args[0])
            if step.op == "branch":
                ways += (bool(self._evaluate(step.args[0])),)
                continue
            self._results[last] = self._run(step)
            if step.op == "child":
                paths = self._trace(history)

    def _trace(self, history: list[Reads]) -> list[list[Step]]:
        """`history` has the reads before each call of a child. It gains those that are due now."""
        history.append({})
        self._values = values = [self._module, self._function]

        def recall(place: int, access: Access, key: Any) -> Finding:
            calls, read = len(tracer.called_children()), (id(values[place]), access, key)
            reads = history[calls] if calls < len(history) else {}
            if read not in reads:
                reads[read] = look_up(values, place, access, key), values.pop()
            values.append(reads[read][1])
            return reads[read][0]

        tracer = Tracer(self._function, recall, self._excluded)
        return tracer.paths()

    def _evaluate(self, value: Any) -> Any:
        if not isinstance(value, Slot):
            is_nested = type(value) in (tuple, list)
            return type(value)(map(self._evaluate, value)) if is_nested else value
        if value.step not in self._results:  # The program had put it off, for our call.
            self._results[value.step] = self._run(self._steps[value.step])
        elif self._results[value.step] is None:
            raise Unproven("needs a value that has been freed")
        return self._results[value.step]

    def _run(self, step: Step) -> Any:
        args = self._evaluate(step.args)
        kwargs = {name: self._evaluate(value) for name, value in step.kwargs.items()}
        if step.op == "tensor":
            return self._values[step.target]
        if step.op in METADATA:
            return getattr(args[0], step.op)
        if isinstance(step.target, str):
            return getattr(args[0], step.target)(*args[1:], **kwargs)
        return (self._values[step.target] if step.op == "child" else step.target)(*args, **kwargs)


def _ways(steps: list[Step]) -> tuple[bool, ...]:
    return tuple([step.target for step in steps if step.op == "branch"])
