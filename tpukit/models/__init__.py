"""The encoder, and reading and writing it as Hugging Face files."""
