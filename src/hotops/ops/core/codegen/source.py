"""Writes a kernel. Its text depends on the lines and on which tensors are broadcast, and on no size or number."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from textwrap import indent
from typing import NamedTuple

Lines = dict[str, str]
"""Assignments, in order. Each holds for every element of the region, so a sum's line is only its term."""

NAME = re.compile(r"\b[xktgd]\d\w*")
"""A value: an input, a number, a step's result, an output's gradient, or a term of a derivative."""


class Access(NamedTuple):
    """A tensor that a kernel reads or writes."""

    tensor: str
    value: str
    """The name under which it is read, or the one that is written to it."""
    strides: Sequence[int]
    """By sample, row and column."""
    sums: Collection[str] = ()
    """Over "rows", "columns" or both, as far as one program has them. The strides there are by split and by strip."""
    takes_root: bool = False
    fold: int | None = None
    """In a folded kernel, for a tensor that has columns only: its stride from one of a fold's rows to the next."""

    @property
    def has_rows(self) -> bool:
        return bool(self.strides[1]) and "rows" not in self.sums

    @property
    def has_columns(self) -> bool:
        return bool(self.strides[2]) and "columns" not in self.sums

    @property
    def is_aligned(self) -> bool:
        """If so, its strides are passed in vectors, which tells the compiler how wide an access may be."""
        return self.has_columns and self.strides[2] == 1 and self.fold is None

    @property
    def is_transposed(self) -> bool:
        """Whether its rows are neighbours. Its other strides are then passed in vectors of rows."""
        return self.has_rows and self.strides[1] == 1 and self.strides[2] > 1 and not self.sums

    def arguments(self, vector: int, down: int) -> dict[str, int]:
        sample, row, column = self.strides
        if self.is_aligned:
            taken = {"sample": sample // vector, "row": row // vector}
        elif self.is_transposed:
            taken = {"sample": sample // down, "column": column // down}
        else:
            taken = {"sample": sample, "row": row, "column": column}
        taken["fold"] = self.fold or 0
        return {f"{self.tensor}_{axis}": stride for axis, stride in taken.items() if stride or axis == "sample"}

    @property
    def pointers(self) -> str:
        name = self.tensor
        if self.is_transposed:
            return f"{name} + ((sample * {name}_sample + column * {name}_column) * DOWN + row)"
        row = "split.to(tl.int64)" if "rows" in self.sums else "row"
        column = "strip.to(tl.int64)" if "columns" in self.sums else "column" if self.fold is None else "channel"
        terms = [f"sample * {name}_sample"]
        terms += [f"{row} * {name}_row"] * bool(self.strides[1])
        if self.is_aligned:
            terms = [f"({' + '.join(terms)}) * VECTOR", column]
        elif self.strides[2]:
            terms.append(f"{column} * {name}_column")
        terms += [f"turn * {name}_fold"] * bool(self.fold)
        return f"{name} + ({' + '.join(terms)})"

    @property
    def mask(self) -> str:
        return [["None", "in_width"], ["in_height", "live"]][self.has_rows][self.has_columns]


def pruned(lines: Lines, wanted: Iterable[str], given: Collection[str] = ()) -> tuple[Lines, list[str]]:
    """The lines that `wanted` depends on, and the names that they read from outside."""
    needed, kept = set(wanted), set()
    for name, expression in reversed(lines.items()):
        if name in needed and name not in given:
            kept.add(name)
            needed.update(NAME.findall(expression))
    return {name: expression for name, expression in lines.items() if name in kept}, sorted(needed - kept)


def kernel_source(
    name: str, lines: Lines, reads: Sequence[Access], writes: Sequence[Access], scalars: Sequence[Mapping[str, object]]
) -> str:
    """It takes the tensors, and then the groups of `scalars`. Those in capitals are constants."""
    parameters = [[f"{each.tensor}: Pointer" for each in (*reads, *writes)]]
    for group in filter(None, scalars):
        parameters.append([f"{key}: {'tl.constexpr' if key.isupper() else type(group[key]).__name__}" for key in group])
    signature = "".join(f"    {', '.join(group)},\n" for group in parameters)
    return f"@kernel\ndef {name}(\n{signature}):\n" + indent("\n".join(_body(lines, reads, writes)), "    ") + "\n"


def _body(lines: Lines, reads: Sequence[Access], writes: Sequence[Access]) -> list[str]:
    varying = {each.value for each in reads if each.has_rows}
    for name, expression in lines.items():
        if not varying.isdisjoint(NAME.findall(expression)):
            varying.add(name)
    looped = [(each, *_factored(lines, each.value, varying)) for each in writes if "rows" in each.sums]
    terms = list(dict.fromkeys(term for _, term, _ in looped))
    stored = [each for each in writes if "rows" not in each.sums]
    by_tile = pruned(lines, [*terms, *(each.value for each in stored)])[0]
    is_folded = any(each.fold is not None for each in (*reads, *writes))
    before = [
        "admit_next_kernel(ADMITS)",
        "sample, split, strip = own_place(splits, strips)",
        "column = indices(strip, COLUMNS)[None, :]",
        "in_width = column < vectors.to(tl.int64) * VECTOR",
        *["turn, channel = unfolded(column, channels)"] * is_folded,
        *(_load(each) for each in reads if not each.has_rows),
        *(f"{name} = {expression}" for name, expression in lines.items() if name not in varying),
        *(f"{term}_sums = tl.zeros((ROWS, COLUMNS), tl.float32)" for term in terms),
    ]
    tile = [
        f"row = indices({'block' if looped else 'split'}, ROWS)[:, None]",
        "in_height = row < height // DOWN * DOWN",
        "live = in_height & in_width",
        *(_load(each) for each in reads if each.has_rows),
        *(f"{name} = {expression}" for name, expression in by_tile.items() if name in varying),
        *(f"{term}_sums += tl.where(live, {term}, 0.0)" for term in terms),
        *(_store(each, each.value, "live") for each in stored),
    ]
    if not looped:
        return before + tile
    return [
        *before,
        "for block in tl.range(split, tl.cdiv(height, ROWS), splits, num_stages=STAGES):",
        *(f"    {line}" for line in tile),
        *(f"{term}_total = tl.sum({term}_sums, 0, keep_dims=True)" for term in terms),
        *(_store(each, total, "in_width") for each, _, total in looped),
    ]


def _factored(lines: Lines, value: str, varying: Collection[str]) -> tuple[str, str]:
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


def _load(access: Access) -> str:
    return f"{access.value} = tl.load({access.pointers}, {access.mask}).to(tl.float32)"


def _store(access: Access, value: str, live: str) -> str:
    if "columns" in access.sums:
        value = f"tl.sum(tl.where({live}, {value}, 0.0){', 1, keep_dims=True' * access.has_rows})"
    return f"tl.store({access.pointers}, {f'sqrt({value})' if access.takes_root else value}, {access.mask})"
