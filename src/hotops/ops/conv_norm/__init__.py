"""A dense convolution and the batch norm after it, with the convolution's output never stored."""
