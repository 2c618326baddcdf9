"""Top-k for a large `k`, or for a few long rows."""
