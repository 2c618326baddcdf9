"""The `minimax-plugin` command."""
