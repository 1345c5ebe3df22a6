"""The files of PyTorch's TunableOp. A file's kind is told from its content; an empty one is TunableOp's if it is named
`.csv`.

- **Reading** takes a BOM, UTF-16, CRLF, quotes, semicolons or tabs, decimal commas, trailing separators and empty rows.
  Without an `_ld_` part, as from torch 2.4 and 2.5, operands are taken to be unpadded. A line that cannot be used is
  named on standard error and skipped. That includes a size over 2^31 - 1, and matrices over 1 TiB.
- **Tuning** takes a row's dtypes, transposes and leading dimensions. `tf32` rows are tuned with TF32 on, and `float`
  rows with it off. TunableOp's key has no activation, `use_fast_accum` or batch stride, so a row is tuned without the
  first two. Its batch is interleaved if that fits in the leading dimension, as heads of attention are, and otherwise
  stacked. Matrices larger than the GPU's memory are left out, and without a GPU so are rows of over 2^24
  multiplications.
"""
