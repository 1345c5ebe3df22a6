"""What hotops shows a person: `explain` and the benchmarks."""
