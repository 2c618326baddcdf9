"""The public operations, one a file: its contract, its checks, and its dispatch."""
