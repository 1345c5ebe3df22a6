"""Writes a kernel. Its text depends on the lines and on which tensors are broadcast, and on no size or number."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from textwrap import indent

from hotops.ops.core.codegen.geometry import Tiling

Lines = dict[str, str]
"""Assignments, in order. Each holds for every element of the region, so a sum's line is only its term."""

NAME = re.compile(r"\b[xktgd]\d\w*")
"""A value: an input, a number, a step's result, an output's gradient, or a term of a derivative."""


class Access:
    """How a kernel reads a value from a tensor, or writes one to it: its `pointers`, and the `arguments` in them."""

    def __init__(
        self, tensor: str, value: str, strides: Sequence[int], tiling: Tiling, sums: bool = False, root: bool = False
    ) -> None:
        """If it `sums`, each program adds up its share of the axes that have no stride, and writes one of `parts`."""
        has_rows, has_columns = bool(strides[1]), bool(strides[2])
        self.tensor, self.value, self.has_rows = tensor, value, has_rows
        self.sums_rows, self.sums_columns = sums and not has_rows, sums and not has_columns
        self.is_folded = tiling.fold > 1 and has_columns and not has_rows
        """Whether its columns come round again for each of a fold's rows."""
        self.mask = [["None", "in_width"], ["in_height", "live"]][has_rows][has_columns]
        self.parts, self.size, (by_sample, by_row, by_column) = tiling.partials(strides) if sums else (1, 0, strides)
        self.takes_root = root and self.parts == 1

        row = "split.to(tl.int64)" if self.sums_rows else "row"
        column = "strip.to(tl.int64)" if self.sums_columns else "channel" if self.is_folded else "column"
        terms = [f"sample * {tensor}_sample"] + [f"{row} * {tensor}_row"] * bool(by_row)
        # Strides that are passed in vectors tell the compiler how wide an access may be.
        if has_columns and by_column == 1 and not self.is_folded:
            steps = {"sample": by_sample // tiling.vector, "row": by_row // tiling.vector}
            terms = [f"({' + '.join(terms)}) * VECTOR", column]
        elif has_columns and has_rows and by_row == 1:  # transposed, so the vectors are of rows
            steps = {"sample": by_sample // tiling.down, "column": by_column // tiling.down}
            terms = [f"({terms[0]} + column * {tensor}_column) * DOWN", row]
        else:
            steps = {"sample": by_sample, "row": by_row, "column": by_column, "fold": self.size * self.is_folded}
            terms += [f"{column} * {tensor}_column"] * bool(by_column) + [f"turn * {tensor}_fold"] * bool(steps["fold"])
        self.pointers = f"{tensor} + ({' + '.join(terms)})"
        self.arguments = {f"{tensor}_{axis}": step for axis, step in steps.items() if step or axis == "sample"}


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
    looped = [(each, *_factored(lines, each.value, varying)) for each in writes if each.sums_rows]
    terms = list(dict.fromkeys(term for _, term, _ in looped))
    stored = [each for each in writes if not each.sums_rows]
    by_tile = pruned(lines, [*terms, *(each.value for each in stored)])[0]
    is_folded = any(each.is_folded for each in (*reads, *writes))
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
    if access.sums_columns:
        value = f"tl.sum(tl.where({live}, {value}, 0.0){', 1, keep_dims=True' * access.has_rows})"
    return f"tl.store({access.pointers}, {f'sqrt({value})' if access.takes_root else value}, {access.mask})"
