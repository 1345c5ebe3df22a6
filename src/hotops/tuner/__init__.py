"""From a call to its implementation. Knows no operator and imports no Triton."""
