"""Model files as Hugging Face lays them out: sources, tokenizers, weights in and out."""
