"""Keep M3 off MoE kernels that compute another activation."""
