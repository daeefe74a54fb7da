"""Calls that give an existing Keras script the trainer's gains, in Keras 3 and in tf_keras."""
