#!/usr/bin/env bash
# Writes the raw results behind docs/benchmarks.md into a folder. Run `make test` first, for .venv, and add
# transformers and psutil.
set -euo pipefail
folder=${1:-benchmarks/results}
mkdir -p "$folder/operators"
export HOTOPS_RESULTS=$(mktemp -d)/results.jsonl  # as a new user has it

for table in batch_norm pooling cat-in-networks cat-configurations grouped depthwise large-kernels timm-layers \
  stem gemm conv-norm conv-norm-inference; do
  .venv/bin/hotops bench --ops "$table" --compile --json > "$folder/operators/$table.json"
done
.venv/bin/python benchmarks/training.py --json "$folder/training.json"
.venv/bin/python benchmarks/backend.py > "$folder/backend.json"
.venv/bin/python benchmarks/inference.py > "$folder/inference.json"
.venv/bin/python benchmarks/layouts.py > "$folder/layouts.json"
.venv/bin/python benchmarks/sweep/run.py --json "$folder/sweep.json" || true  # its faults are among its results
.venv/bin/python benchmarks/first_step.py > "$folder/first-step.json"
for name in choices budgets results_file; do
  .venv/bin/python "benchmarks/tuner/$name.py" > "$folder/tuner-${name/_/-}.json"
done
