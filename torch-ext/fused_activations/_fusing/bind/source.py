"""Writes small Python functions, which then run at the speed of hand-written ones."""

from __future__ import annotations

from typing import Any

from ..trace.facts import FUNCTION, MODULE, Access, Fact, FactKind, bound_by, layers_of


class Source:
    """The constants of one generated function. Its first argument is the module, `self`."""

    def __init__(self, function: Any, facts: list[Fact]) -> None:
        self._function, self._facts = function, facts
        self._constants: dict[str, Any] = {}
        self.lines: list[str] = []  # Those of a guard.

    def constant(self, value: Any) -> str:
        """The name under which the function can read `value`."""
        for name, known in self._constants.items():
            if known is value or (
                type(known) is type(value) and repr(known) == repr(value) and known == value
            ):
                return name
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def path(self, index: int) -> str:
        """An expression for the value with that index."""
        if index in (MODULE, FUNCTION):
            return "self" if index == MODULE else self.constant(self._function)
        fact = self._facts[index - 2]
        if fact.kind is FactKind.IDENTITY:
            return self.constant(fact.value)
        return self.read(fact, self.path(fact.read.parent))

    def read(self, fact: Fact, parent: str) -> str:
        """An expression that repeats a fact's read, given one for its parent."""
        access, key = fact.read.access, fact.read.key
        if access is Access.ATTRIBUTE:
            if fact.registry:
                return f"{parent}.{fact.registry}[{key!r}]"
            return f"{parent}.{key}" if key.isidentifier() else f"getattr({parent}, {key!r})"
        if access is Access.ITEM:
            return f"{parent}[{self.constant(key)}]"
        if access is Access.BOUND:
            return f"{self.constant(bound_by)}({parent})"
        if access is Access.LAYERS:
            return f"{self.constant(layers_of)}({parent})"
        if access is Access.GLOBAL:
            return f"{parent}.__globals__[{key!r}]"
        if access is Access.CELL:
            return f"{parent}.__closure__[{key}].cell_contents"
        return f"type({parent})"

    def require(self, test: str) -> None:
        self.lines.append(f"if not ({test}): return False")

    def guard(self, signature: str, result: str = "True") -> Any:
        """The function of the `lines`. It also returns False if what they read no longer exists."""
        body = ["try:", *[f"    {line}" for line in dict.fromkeys(self.lines)]]
        body += ["except (AttributeError, LookupError, ValueError):", "    return False"]
        return self.function(signature, [*body, f"return {result}"])

    def function(self, signature: str, body: list[str]) -> Any:
        text = "\n    ".join([f"def {signature}:", *body])
        defined: dict[str, Any] = {}
        exec(compile(text, "<fused-activations>", "exec"), self._constants, defined)
        (function,) = defined.values()
        function.source = text  # This is for people who debug it.
        return function
