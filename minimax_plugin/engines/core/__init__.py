"""What every adapter shares. Nothing here imports an engine."""
