"""The objectives, the optimizer and the loop around them, written once for every engine."""
