"""Memory and time arithmetic over a histogram of lengths, and the search. No TensorFlow."""
