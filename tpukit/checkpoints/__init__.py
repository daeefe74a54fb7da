"""The saved state of a run, and its format."""
