"""Train BERT-style encoders with Keras on TPUs, GPUs and CPUs."""
