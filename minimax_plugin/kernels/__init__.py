"""Triton kernels and their launchers. They know no engine, and trust `ops` to have checked the arguments."""
