"""Cuts an MLP out of a longer `forward`, so that it can be traced like a module of its own.

The layers of Whisper, BART and OPT have their MLP inline, after the attention:

    hidden_states = self.activation_fn(self.fc1(hidden_states))
    hidden_states = dropout(hidden_states, p=self.activation_dropout, training=self.training)
    hidden_states = self.fc2(hidden_states)

Such a run of statements reads one local variable and writes one. So it can move into a function
`piece(self, hidden_states)`, and a call can take its place, with no change to what anything means.
"""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Iterator
from functools import lru_cache, update_wrapper
from types import CellType, CodeType, FunctionType
from typing import Any, Callable, NamedTuple

_CALL = "fused_activations_piece"


class Outline(NamedTuple):
    piece: FunctionType
    # Given what to call in the piece's place, this returns the rest of the method.
    around: Callable[[Any], FunctionType]


def outline(method: Any) -> Outline | None:
    """The run that calls the most children, in a method that takes several arguments."""
    return _outline(method, inspect.unwrap(method).__code__) if _can_rewrap(method) else None


@lru_cache(maxsize=1024)
def _outline(method: FunctionType, code: CodeType) -> Outline | None:
    """A reloader may swap a function's code, so that is part of the cache's key."""
    function = inspect.unwrap(method)
    if code.co_argcount < 3 or code.co_freevars or inspect.isgeneratorfunction(function):
        return None
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    definition = _definition(source, code)
    run = definition and max(_runs(definition.body, code), key=_child_calls, default=None)
    if definition is None or not run or _child_calls(run) < 2:
        return None
    owner, result = code.co_varnames[0], _target(run[0])
    (given,) = _locals_read(run[0], code)
    (piece,) = _parsed(f"def forward({owner}, {given}): return {result}", run[0])
    piece.body[:0] = run
    start = definition.body.index(run[0])
    call = _parsed(f"{result} = {_CALL}({owner}, {given})", run[0])
    definition.body[start : start + len(run)] = call
    (maker,) = _parsed(f"def make({_CALL}): return {definition.name}", definition)
    maker.body.insert(0, _bare(definition))
    make = _defined(maker, function)

    def around(call: Any) -> FunctionType:
        rest = make(call)
        rest.__defaults__, rest.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return _rewrapped(method, update_wrapper(rest, function))

    return Outline(_defined(piece, function), around)


@lru_cache(maxsize=4)
def _code_in(source: str) -> list[CodeType]:
    found = [compile(source, "", "exec", dont_inherit=True)]
    for code in found:
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


def _definition(source: str, code: CodeType) -> ast.FunctionDef | None:
    """The function's syntax tree, if the file still compiles to the very code that runs."""
    try:
        # Python renames a class's private attributes, which it would not do outside the class.
        if code not in _code_in(source) or any("__" in name[1:-2] for name in code.co_names):
            return None
    except SyntaxError:
        return None
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            first_line = min([node.lineno, *(d.lineno for d in node.decorator_list)])
            if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                return node
    return None


def _runs(body: list[ast.stmt], code: CodeType) -> Iterator[list[ast.stmt]]:
    """Neighbouring assignments to one variable, of which all but the first read no other."""
    run: list[ast.stmt] = []
    for statement in body:
        target, read = _target(statement), _locals_read(statement, code)
        if not (run and target == _target(run[0]) and read == {target}):
            yield run
            run = []
        if target and target != code.co_varnames[0] and len(read) == 1:
            run.append(statement)
    yield run


def _target(statement: ast.stmt) -> str | None:
    """The variable that a statement assigns, if it is an assignment that writes nothing else."""
    if not isinstance(statement, ast.Assign):
        return None
    written = [n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", None), ast.Store)]
    return written[0].id if len(written) == 1 and isinstance(written[0], ast.Name) else None


def _locals_read(statement: ast.stmt, code: CodeType) -> set[str]:
    """All but `self`."""
    names = [n for n in ast.walk(statement) if isinstance(n, ast.Name)]
    read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    return read & {*code.co_varnames, *code.co_cellvars} - {code.co_varnames[0]}


def _child_calls(run: list[ast.stmt]) -> int:
    callees = [n.func for s in run for n in ast.walk(s) if isinstance(n, ast.Call)]
    return sum(isinstance(f, ast.Attribute) and ast.unparse(f.value) == "self" for f in callees)


def _parsed(text: str, place: ast.stmt) -> list[Any]:
    """In a traceback, these statements appear at `place`."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return tree.body


def _bare(definition: ast.FunctionDef) -> ast.FunctionDef:
    """Without the parts that Python evaluates when it defines a function."""
    arguments = definition.args
    definition.decorator_list, definition.returns = [], None
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return definition


def _defined(definition: ast.FunctionDef, like: FunctionType) -> FunctionType:
    module, defined = ast.Module([definition], []), dict[str, FunctionType]()
    code = compile(module, like.__code__.co_filename, "exec", dont_inherit=True)
    exec(code, like.__globals__, defined)
    return defined[definition.name]


def _holds_wrapped(cell: CellType, method: Any) -> bool:
    try:
        return cell.cell_contents is method.__wrapped__
    except ValueError:  # The cell is empty.
        return False


def _can_rewrap(method: Any) -> bool:
    """Whether each decorator is a plain function, which holds what it wraps in its closure."""
    if not isinstance(method, FunctionType) or not hasattr(method, "__wrapped__"):
        return isinstance(method, FunctionType)
    holds_it = any(_holds_wrapped(cell, method) for cell in method.__closure__ or ())
    return holds_it and _can_rewrap(method.__wrapped__)


def _rewrapped(method: Any, innermost: Any) -> FunctionType:
    """Copies of the method's decorators, around another function."""
    if not hasattr(method, "__wrapped__"):
        return innermost
    inner = CellType(_rewrapped(method.__wrapped__, innermost))
    closure = tuple(inner if _holds_wrapped(cell, method) else cell for cell in method.__closure__)
    twin = FunctionType(method.__code__, method.__globals__, None, method.__defaults__, closure)
    twin.__kwdefaults__ = method.__kwdefaults__
    update_wrapper(twin, method)
    return twin
