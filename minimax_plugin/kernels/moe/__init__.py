"""The MoE layer's kernels: the router GEMM, top-k routing, and the experts' activation."""
