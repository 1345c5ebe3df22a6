"""Joins files into one that PyTorch loads."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from hotops.tunableop.reading import VALIDATOR, Row, TunableOpFile
from hotops.tuner.results_file import Refused

VERSION = "PT_VERSION"


class Merged(NamedTuple):
    validators: dict[str, str]
    rows: list[Row]
    notes: list[str]

    @property
    def lines(self) -> list[str]:
        header = [f"{VALIDATOR},{name},{value}" for name, value in self.validators.items()]
        return header + [row.line for row in self.rows]


def merge(files: Sequence[TunableOpFile]) -> Merged:
    """Of rows for one problem, keeps the fastest that was measured, or else the first. Raises `Refused`."""
    results = [file for file in files if file.has_results]
    validators, notes = _common_validators(results) if results else ({}, [])
    best: dict[tuple[str, str], Row] = {}
    for row in (row for file in files for row in file.rows if row.solution or not results):
        if row.key not in best or (row.milliseconds or math.inf) < (best[row.key].milliseconds or math.inf):
            best[row.key] = row
    for file in files:
        if untuned := {row.key for row in file.rows} - best.keys():
            notes.append(f"{file.path}: left {len(untuned)} untuned out, as a results file has no place for them")
    return Merged(validators, list(best.values()), notes)


def _common_validators(files: Sequence[TunableOpFile]) -> tuple[dict[str, str], list[str]]:
    """A solution is a number in one build of a BLAS library for one GPU, so only PyTorch's version may differ."""
    for file in files:
        if all(each.name != VERSION for each in file.validators):
            raise Refused(
                f"{file.path} is refused: PyTorch loads no results without the line {VALIDATOR},{VERSION},..."
            )
    common = {each.name: each.value for each in reversed(files[0].validators)}
    versions: dict[str, str] = {}
    for file in files:
        absent = [(name, None) for name in common if all(each.name != name for each in file.validators)]
        for name, value in [(each.name, each.value) for each in file.validators] + absent:
            if name == VERSION and value:
                versions.setdefault(value, str(file.path))
            elif value != common.get(name):
                raise Refused(
                    f"the files cannot be merged: {name} is {common.get(name) or 'absent'} in {files[0].path} and "
                    f"{value or 'absent'} in {file.path}, and a solution holds only for its own GPU and libraries"
                )
    newest = max(versions, key=lambda version: [digits.zfill(9) for digits in re.findall(r"\d+", version)])
    notes = [
        f"{path}: its {VERSION} is {version}; the merged file has {newest}, and only that PyTorch will load it"
        for version, path in versions.items()
        if version != newest
    ]
    return {each.name: common[each.name] for each in files[0].validators} | {VERSION: newest}, notes
