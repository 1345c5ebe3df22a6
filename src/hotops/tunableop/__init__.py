"""The files of PyTorch's TunableOp. docs/tunableop.md describes what is done with them."""
