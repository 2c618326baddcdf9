"""What every kernel shares."""
