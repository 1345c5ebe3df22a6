"""Batch norm over a matrix with a row for each pixel and a column for each channel.

Each direction has three steps. The first reduces the rows to a few partial results a channel, the
second combines those in a fixed order, and the third sweeps the matrix again, last rows first, because
those are still in L2. On smaller matrices, one kernel does the last two steps, or all three.

                reduce                 combine                sweep           two or three steps
    forward     partial_moments        combine_moments        normalize       forward_by_columns
    backward    partial_gradient_sums  combine_gradient_sums  input_gradient  backward_by_columns

`table` is four float32 rows of `channels`: mean, 1 / deviation, scale and shift. Backward reads it in
place of the parameters, so that it recomputes exactly the ReLU mask that forward applied.

The channel count arrives as `vectors * VECTOR`: one kernel serves every width, and the compiler
still knows how wide an access may be. A pointer that is None leaves its feature out of the kernel.
"""
