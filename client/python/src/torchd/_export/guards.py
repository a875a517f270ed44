"""What torch.export assumes about the inputs' sizes, in the form that the daemon checks."""

import json
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

# A number, ["size", input, dimension], or an operation followed by its operands.
Term: TypeAlias = int | list[Any]
Guard: TypeAlias = dict[str, Any]  # its "text" and its "test"

METADATA_KEY = "torchd.guards"

# By the name of SymPy's or PyTorch's class.
_NAMES = {
    "Add": "+",
    "Mul": "*",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "Min": "min",
    "Max": "max",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    "And": "and",
    "Or": "or",
}
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
}


def _term(expression: Any, sizes: Mapping[Any, Term]) -> Term:
    kind = type(expression).__name__
    if expression in sizes:
        return sizes[expression]
    if kind in ("BooleanTrue", "BooleanFalse") or getattr(expression, "is_Integer", False):
        return int(kind == "BooleanTrue") if kind.startswith("Boolean") else int(expression)
    if kind in ("GreaterThan", "StrictGreaterThan"):
        return _term(expression.reversed, sizes)
    if kind == "Not":
        return ["==", _term(expression.args[0], sizes), 0]
    if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] > 0:
        return ["*", 1, *[_term(expression.args[0], sizes)] * int(expression.args[1])]
    if kind not in _NAMES:
        raise ValueError(f"it assumes something about {expression} that torchd cannot check")
    return [_NAMES[kind], *(_term(each, sizes) for each in expression.args)]


def guards_of(program: Any, names: Sequence[str]) -> list[Guard]:
    """`names` are the package's own for the program's inputs."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    sizes: dict[Any, Term] = {}
    words, environment = {}, None
    for name, placeholder in zip(names, program.graph_signature.user_inputs, strict=True):
        for dimension, size in enumerate(values[placeholder].shape):
            if not isinstance(size, int):
                # The guards use the symbols as they were before any was replaced by another.
                symbol, environment = size.node._expr, size.node.shape_env
                sizes[symbol] = ["size", name, dimension]
                words[symbol] = type(next(iter(symbol.free_symbols)))(f"{name}.size({dimension})")
    guards = [] if environment is None else [guard.expr for guard in environment.guards]
    return [{"text": str(each.xreplace(words)), "test": _term(each, sizes)} for each in guards]


def as_metadata(guards: Sequence[Guard]) -> dict[str, str]:
    return {METADATA_KEY: json.dumps(list(guards))}


def all_hold(guards: Sequence[Guard], shapes: Mapping[str, Sequence[int]]) -> bool:
    def value(term: Term) -> int:
        if isinstance(term, int):
            return term
        if term[0] == "size":
            return shapes[term[1]][term[2]]
        return reduce(_OPERATIONS[term[0]], map(value, term[1:]))

    try:
        return all(value(guard["test"]) for guard in guards)
    except ZeroDivisionError:
        return False
