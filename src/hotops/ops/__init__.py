"""The operators, a folder each: `kernels`, `plans`, `function` and `cases`."""
