"""A network's first convolution, whose few input channels the vendor's kernels are not made for."""
