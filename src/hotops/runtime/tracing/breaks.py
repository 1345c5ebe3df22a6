"""Where and why a graph broke, in the program's own source, for `explain`."""

import os
import re
import sysconfig
from traceback import FrameSummary
from typing import Any

import torch

from hotops.runtime import dynamo

_OURS = os.path.dirname(os.path.dirname(dynamo.__file__))
_LIBRARIES = "<", *(os.path.join(each, "") for each in (os.path.dirname(torch.__file__), _OURS))
_CAUSES = {
    "generic_jump": "a branch on a tensor's value",
    "Data-dependent branching": "a branch on a tensor's value",
    "output shape depends on input Tensor data": "a size that depends on a tensor's values",
    "No ops traced": None,  # the function has nothing left to do
}
"""In place of Dynamo's words."""


def note_trace(output: Any) -> None:
    ending = output.tracer_output.output_graph.compile_subgraph_reason
    if ending.graph_break:
        _note(ending.reason, ending.user_stack)


def note_refusal(error: BaseException) -> None:
    """Of a function that got no trace. Dynamo wraps the first error in one that only says so."""
    while getattr(error.__cause__ or error.__context__, "real_stack", None):
        error = error.__cause__ or error.__context__ or error
    _note(getattr(error, "msg", None) or str(error), getattr(error, "real_stack", None) or [])


def _note(message: str, stack: list[FrameSummary]) -> None:
    if (found := dynamo.breaks.get()) is None:
        return
    if frame := next((each for each in reversed(stack) if _is_the_programs(each.filename)), None):
        explanation = re.search(r"Explanation: (.+)", message)
        cause = explanation[1] if explanation else message.strip().partition("\n")[0]
        if cause := next((ours for theirs, ours in _CAUSES.items() if theirs in message), cause):
            found.append(dynamo.Break(frame.filename, frame.lineno or 0, frame.line or "", cause))


def _is_the_programs(file: str) -> bool:
    is_pythons = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return not (is_pythons or file.startswith(_LIBRARIES))
