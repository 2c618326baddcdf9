"""`minimax-plugin smoke`: recipes, the servers that they start, and the checks on what a server says."""
