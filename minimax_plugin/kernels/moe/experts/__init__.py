"""The kernels of `fused_experts`. A "pair" is one slot of one token, and so one expert to compute.

A few tokens take two launches, in `gemv`, which stream each pair's weights through the CUDA cores. A larger
batch is sorted by expert (`sort`), multiplied on the tensor cores (`grouped` or `grouped_sm90`), and summed.
"Up" is the product with `w13` and the activation, and "down" is the product with `w2`.
"""
