"""Models of Hugging Face's `transformers`, which is imported on first use."""
