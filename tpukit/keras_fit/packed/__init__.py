"""How a `PretrainedModel` runs the trainer's passes under `fit`, `evaluate` and `predict`.

Keras reads the data as ever. Each batch that it hands over is checked, planned for and packed on
the host (`dispatch`), and a `step` then runs the passes and gives their outputs to Keras's loss and
metrics (`scoring`). `on_tensorflow` and `on_jax` fit that into each backend's trainer.
"""
