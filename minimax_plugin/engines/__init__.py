"""Thin adapters that put the operations into an engine, and what they have in common."""
