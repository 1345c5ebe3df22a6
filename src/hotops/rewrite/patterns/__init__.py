"""One module for each pattern. Each has an `apply(graph)`, which rewrites in place."""
