#!/usr/bin/env bash
# Writes the raw results behind docs/benchmarks.md into a folder. Run `make demo` first, for .venv.
set -euo pipefail
out=${1:-benchmarks/results}
mkdir -p "$out"

.venv/bin/hotops bench --ops --compile --json > "$out/operators.json"
.venv/bin/hotops bench resnet50 --batch 256 --compile --json > "$out/resnet50-256.json"
.venv/bin/hotops bench resnet50 --batch 32 --json > "$out/resnet50-32.json"
.venv/bin/python benchmarks/first_step.py > "$out/first-step.json"
