"""The engine for TPUStrategy and for the other strategies of TensorFlow."""
