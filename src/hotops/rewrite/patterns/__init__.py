"""One module for each pattern. Its steps take a graph, and rewrite it in place."""
