"""The encoders and their heads, written once for every engine."""
