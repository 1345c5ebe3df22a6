"""With a row for each output pixel, the input is X (M x K), the weight W (N x K) and their product Z = X W'.

Given a norm's stats, the kernels in `forward` apply it in the product's epilogue. In training, the statistics come
from the small X alone: Z has the means W mean(X), and the variances diag(W cov(X) W').

    partial_covariances -> combine_splits -> project_covariances -> (recheck_statistics) -> finish_statistics

Backward is linear in G, the gradient at the activation's input, and in X. So G'X gives every parameter's gradient, and
the input's is one product, G A + X B + c, with small matrices folded from W.

    partial_gradient_products -> combine_splits -> (recheck_slopes) -> (exact_gradients)
        -> parameter_gradients -> fold_weights -> folded_input_gradient

Where weights cancel nearly dependent inputs, all of these sums cancel too. That depends on the data, so every call
looks for it. A *group* of channels with such a one is *ill-conditioned*, and the kernels in brackets compute its part
of Z after all. For any other group they return at once. A channel is ill-conditioned if its variance is under 1/64 of
the size of its terms. On photographs, the least such share in timm's pretrained ResNet-50 is 1/13.

The rest of the design is about rounding too:

- A mean more than 4 deviations from zero is subtracted before the covariances are summed. A nearer one is not, as the
  difference would have to be rounded to 16 bits.
- The folded matrices are rounded alike for every row, and an earlier norm's gradient would add those errors up, to 65
  times PyTorch's. So each term is made from the rounded one before it, and the one that cannot be is kept in two parts.
- Long products are added in fp32 outside the matrix units, which truncate.
- An ill-conditioned group's gradient of Z is rounded, and so no longer sums to zero. What is left, times the input's
  mean, is taken off the weight's gradient.

`stats` is the norm's five rows, then the squared length of each channel's weights, then 1 for an ill-conditioned
channel. `sizes` are M, N, K, and the height and width of the input and of the output.
"""
