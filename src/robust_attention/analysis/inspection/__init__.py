"""`robust-attention inspect`: several models on the same samples, layer by layer."""
