"""Digests of what each operator compiles and launches, which may change only on purpose.

    python -m tests.ops.kernel_digests [--sample | --record [--same-speed]] [OPERATOR ...]

A change raises the operator's `version`, which discards its stored results. A fix that leaves its candidates' speeds in
the same order is recorded with `--same-speed` instead.

A case's digest covers the grids, launch options and sizes of all its kernel candidates on sm_90. For the cases marked
`cross_compile` it also covers their Triton IR, without names or source locations. Triton's own hash would not do: it
follows the source text. This runs as a script, because the tests' own process has Triton's interpreter on.
"""

import argparse
import hashlib
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import triton
from triton._C.libtriton import ir
from triton.compiler import make_backend

from hotops.ops.core.contract import PerPass
from hotops.ops.core.suites import Maker, suites
from hotops.tuner.arguments import tensors
from tests.ops.cross_compile import SURVEYS, blank_arguments, kernel_candidates, launches_of, pretend

RECORD = Path(__file__).parent / "digests" / f"triton-{'.'.join(triton.__version__.split('.')[:2])}.json"


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def digest_of_ir(source, target, options):
    """Stands in for `triton.compile`, and stops once the helpers are inlined."""
    backend, context = make_backend(target), ir.context()
    options, stages = backend.parse_options(options), {}
    ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    generators = backend.get_codegen_implementation(options)
    module = stages["ttir"](source.make_ir(target, options, generators, backend.get_module_map(), context), {})
    numbers = {}
    return digest(
        re.sub(r"[%@][\w.$-]+", lambda name: str(numbers.setdefault(name[0], len(numbers))), module.str_nodebug())
    )


def described(launch, pointers, scalars, with_ir):
    sizes = [value for value in launch.fixed.values() if is_numeric(value)]
    code = with_ir and launch.kernel.warmup(*pointers, *scalars, grid=launch.grid, **launch.fixed, **launch.options)
    return launch.grid, sorted(launch.options.items()), sorted(map(repr, sizes)), code


def is_numeric(value):
    return all(map(is_numeric, value)) if isinstance(value, tuple) else isinstance(value, int | float)


def tuned_parts(operator, args):
    """The operators that store results for the call, by role."""
    return operator.parts(operator.problem(*args), args) if isinstance(operator, PerPass) else {"": (operator, args)}


def calls(names):
    """Each tuned call's operator and label, whether its IR counts, and the launches of each of its candidates."""
    for suite in suites():
        workloads = [] if suite.table in SURVEYS else suite.workloads
        for case, is_workload in [(case, False) for case in suite.cases] + [(case, True) for case in workloads]:
            args = blank_arguments(case) if is_workload else case.build(Maker("cpu", case.dtypes[0]))
            shape = "x".join(map(str, next(iter(tensors(args).values())).shape))
            for role, (operator, operands) in tuned_parts(suite.operator, args).items():
                if not names or operator.name in names:
                    label = " ".join(filter(None, [suite.operator.name, case.name, shape, role]))
                    launches = [launches_of(run, operands) for run in kernel_candidates(operator, operands)]
                    yield operator, label, case.cross_compile, launches


def spare_labels(traced):
    """Of these calls, all but a few with few launches, which together reach every kernel."""
    kernels = defaultdict(list)
    for _, label, _, launches in traced:
        kernels[label] += [launch.kernel.__name__ for candidate in launches for launch, _, _ in candidate]
    missing = set().union(*kernels.values())
    while missing:
        best = max(kernels, key=lambda label: len(missing.intersection(kernels[label])) / (len(kernels[label]) + 1))
        missing.difference_update(kernels.pop(best))
    return set(kernels)


def current(names, trusted):
    """By operator: its version, and a digest for each case. Spare cases keep the one that `trusted` has, if any."""
    found, traced = defaultdict(lambda: {"cases": {}}), []

    def add(operator, label, with_ir, launches):
        cases = found[operator.name]["cases"]
        cases[label] = digest((cases.get(label), [[described(*each, with_ir) for each in run] for run in launches]))

    for call in calls(names):
        operator, _, with_ir, _ = call
        found[operator.name]["version"] = operator.version
        if with_ir:
            traced.append(call)
        else:
            add(*call)
    spare = spare_labels(traced)
    for operator, label, with_ir, launches in traced:
        if label in spare and (known := trusted.get(operator.name, {}).get("cases", {}).get(label)):
            found[operator.name]["cases"][label] = known
        else:
            add(operator, label, with_ir, launches)
    return found


def unannounced_changes(recorded, found):
    return [
        f"{name}: the kernels of {label!r} have changed, so its version must go up"
        for name, now in found.items()
        if name in recorded and now["version"] <= recorded[name]["version"]
        for label, each in now["cases"].items()
        if recorded[name]["cases"].get(label, each) != each
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--sample", action="store_true", help="build the IR of just enough cases to reach each kernel")
    extent.add_argument("--record", action="store_true", help="write the digests of new versions and new cases")
    parser.add_argument("--same-speed", action="store_true", help="accept changes that leave stored choices right")
    parser.add_argument("operators", nargs="*", help="their names in results files; all by default")
    options = parser.parse_args()
    pretend("sm_90")
    triton.compiler.compile = digest_of_ir

    recorded = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    found = current(options.operators, trusted=recorded if options.sample else {})
    if unknown := set(options.operators) - set(found):
        parser.error(f"no results are stored under {', '.join(sorted(unknown))}")
    if options.same_speed and not (options.record and options.operators):
        parser.error("--same-speed takes --record, and the operators that it vouches for")
    if not options.same_speed and (changes := unannounced_changes(recorded, found)):
        sys.exit("\n".join(changes))
    updated = (recorded if options.operators else {}) | found
    if options.record:
        RECORD.write_text(json.dumps(updated, indent=1, sort_keys=True) + "\n")
    elif outdated := sorted(name for name in {*updated, *recorded} if updated.get(name) != recorded.get(name)):
        sys.exit(f"{', '.join(outdated)}: run `python -m tests.ops.kernel_digests --record` with each Triton release")


if __name__ == "__main__":
    main()
