"""What hotops shows a person: `explain`, `tune`, `check` and the benchmarks."""
