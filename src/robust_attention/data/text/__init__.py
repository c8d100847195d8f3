"""Running text and labelled sentences."""
