"""Block selection: score every visible block, then select the best."""
