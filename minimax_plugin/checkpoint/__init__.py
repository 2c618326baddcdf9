"""From a checkpoint's `config.json` to typed settings."""
