"""With a row for each output pixel, the input is X (M x K), the weight W (N x K) and their product Z = X W'.

Given a norm's table, the kernels in `forward` apply it in the product's epilogue. In training, the table comes from the
small X alone: Z has the means W mean(X), and the variances diag(W cov(X) W').

    partial_covariances -> combine_splits -> project_covariances -> (recheck_statistics) -> finish_statistics

Backward is linear in G, the gradient at the activation's input, and in X. So G'X gives every parameter's gradient, and
the input's is one product, G A + X B + c, with small matrices folded from W.

    partial_gradient_products -> combine_splits -> (recheck_slopes) -> (exact_gradients)
        -> parameter_gradients -> fold_weights -> folded_input_gradient

Where weights cancel nearly dependent inputs, all of these sums cancel too. That depends on the data, so every call
looks for it. A *group* of channels with such a one is *doubtful*, and the kernels in brackets compute its part of Z
after all. For any other group they return at once.

`table` is the norm's five rows, then the squared length of each channel's weights, then 1 for a doubtful channel.
`sizes` are M, N, K, and the height and width of the input and of the output.
"""
