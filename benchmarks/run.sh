#!/usr/bin/env bash
# Writes the raw results into a folder, by default benchmarks/results. `make measure` runs this, and then publishes them.
set -euo pipefail
folder=${1:-benchmarks/results}
python=.venv/bin/python
mkdir -p "$folder/operators"
export HOTOPS_RESULTS=$(mktemp -d)/results.jsonl  # as a new user has it

tables=$($python -c "
from hotops.ops.core.suites import suites
print(*dict.fromkeys(suite.table or suite.operator.name for suite in suites() if suite.workloads))")
for table in $tables; do
  $python -m hotops bench --ops "$table" --compile --json > "$folder/operators/$table.json"
done
$python benchmarks/field/run.py --sides eager,hotops,graphs,compile --json "$folder/field.json"
$python benchmarks/training.py --json "$folder/training.json"
$python benchmarks/backend.py > "$folder/backend.json"
$python benchmarks/inference.py > "$folder/inference.json"
$python benchmarks/layouts.py > "$folder/layouts.json"
$python benchmarks/sweep/run.py --json "$folder/sweep.json" || true  # its faults are among its results
$python benchmarks/first_step.py --json "$folder/first-steps.json"
for name in choices budgets results_file; do
  $python "benchmarks/tuner/$name.py" > "$folder/tuner-${name/_/-}.json"
done
