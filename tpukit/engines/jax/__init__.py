"""The engine for JAX. It imports no TensorFlow."""
