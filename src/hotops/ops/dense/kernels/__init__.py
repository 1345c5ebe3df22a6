"""Dense convolution's device code. Importing its modules imports Triton."""
