"""The folder of a run: its checkpoints, its record and its results."""
