"""Support for tf_keras, and for the TensorFlow models of transformers 4."""
