"""Batch norm over a matrix whose columns belong to channels. `matrix.py` has the three ways to see a tensor so.

Each direction has three steps. The first reduces the rows to a few partial results a column, the
second combines those in a fixed order, and the third sweeps the matrix again, last rows first, because
those are still in L2. On smaller matrices, one kernel does the last two steps, or all three.

                reduce                 combine                sweep           two or three steps
    forward     partial_moments        combine_moments        normalize       forward_by_columns
    backward    partial_gradient_sums  combine_gradient_sums  input_gradient  backward_by_columns

Where ranks share their statistics, the kernels in `ranks.py` do the second step.

`table` is five float32 rows of channels: mean, 1 / deviation, scale, shift and variance. Backward reads it in
place of the parameters, so that it recomputes exactly what forward gave the activation. What it cannot
recompute, forward leaves in `notes`.

`S` is the `Scheme`: all that is compiled in. Sizes are not, so one kernel serves them all. A pointer that is None
leaves its feature out of the kernel.
"""
