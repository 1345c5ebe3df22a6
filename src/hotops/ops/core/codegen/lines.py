"""Straight-line code, and which of its values depend on which."""

import re
from collections.abc import Collection, Iterable

Lines = dict[str, str]
"""Assignments, in order. Each holds for every element of the region, so a sum's line is only its term."""

NAME = re.compile(r"\b[xktgd]\d\w*")
"""A value: an input, a number, a step's result, an output's gradient, or a term of a derivative."""


def pruned(lines: Lines, wanted: Iterable[str], given: Collection[str] = ()) -> tuple[Lines, list[str]]:
    """The lines that `wanted` depends on, and the names that they read from outside."""
    needed, kept = set(wanted), set()
    for name, expression in reversed(lines.items()):
        if name in needed and name not in given:
            kept.add(name)
            needed.update(NAME.findall(expression))
    return {name: expression for name, expression in lines.items() if name in kept}, sorted(needed - kept)


def following(lines: Lines, sources: Iterable[str]) -> set[str]:
    """The `sources`, and all the values that depend on them."""
    found = set(sources)
    for name, expression in lines.items():
        if not found.isdisjoint(NAME.findall(expression)):
            found.add(name)
    return found


def factored(lines: Lines, value: str, varying: Collection[str]) -> tuple[str, str]:
    """For a sum along which only the `varying` values change: its term, and what to do with its total.

    A derivative is linear in the gradient. If its other operands are constant, it can be applied once, to the total.
    """
    formula = value
    while value[0] == "d":
        term, *others = sorted(set(NAME.findall(lines[value])), key=lambda name: name[0] not in "dg")
        if term not in varying or any(name in varying or name[0] in "dg" for name in others):
            break
        formula, value = re.sub(rf"\b{value}\b", f"({lines[value]})", formula), term
    return value, re.sub(rf"\b{value}\b", f"{value}_total", formula)
