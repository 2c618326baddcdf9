"""The kernels of `fused_experts`."""
