"""Batch norm over a matrix with a row for each pixel and a column for each channel.

A tall matrix takes three kernels in each direction. The first reduces the rows to a few partial
results a channel, the second combines those in a fixed order, and the third sweeps the matrix again,
last rows first, because those are still in L2. A short one takes a single kernel, whose programs own
whole columns and do all three steps.

                reduce                 combine                sweep           all three
    forward     partial_moments        combine_moments        normalize       forward_by_columns
    backward    partial_gradient_sums  combine_gradient_sums  input_gradient  backward_by_columns

`table` is four float32 rows of `channels`: mean, 1 / deviation, scale and shift. Backward reads it in
place of the parameters, so that it recomputes exactly the ReLU mask that forward applied.

The channel count arrives as `vectors * VECTOR`: one kernel serves every width, and the compiler
still knows how wide an access may be. A pointer that is None leaves its feature out of the kernel.
"""
