"""Exact top-k over windows of rows."""
