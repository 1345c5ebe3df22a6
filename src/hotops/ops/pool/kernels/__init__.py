"""Pooling's device code: two pairs of kernels serve every operator, rank and layout.

    patches   small regular windows, unrolled. A lane owns a patch of neighbours and loads what they share once
    loops     any window: large, dilated, adaptive or global. Several lanes may share one
    folds     what a window is reduced with: "max", "amax", "mean" or "lp"
    lanes     from a program to its pixels, and from a pixel to its address

Forward writes the output and, if a gradient is needed, one *note* an output: for "max", which tap of the window won;
for "amax", how many did; for "lp", the slope of the root. Backward gathers, so it needs no zero fill and no atomics.

A tensor is channels-last or *planar*, which is contiguous: a plane of pixels for each image and channel. Wide accesses
take neighbouring channels in the first, and in the second a *run* of neighbouring pixels, where the width aligns it.
"""
