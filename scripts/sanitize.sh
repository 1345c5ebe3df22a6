#!/usr/bin/env bash
# Looks for stray and misaligned accesses on an NVIDIA GPU. Arguments go to pytest, as in `-k pool`.
set -euo pipefail
cd "$(dirname "$0")/.."

# Inside the caching allocator's blocks, an access past a tensor would go unseen.
PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --target-processes all --error-exitcode 1 \
  "${PYTHON:-.venv/bin/python}" -m pytest -q -n auto --maxprocesses 8 \
  tests/ops/test_conformance.py tests/ops/test_properties.py "$@"
