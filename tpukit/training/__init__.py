"""The step, the optimizer and the loop around them."""
