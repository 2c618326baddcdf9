"""`minimax-plugin compare`: a stock server against one with the plugin, on the same prompts."""
