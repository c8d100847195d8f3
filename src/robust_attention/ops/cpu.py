"""What attention has to know about a CPU to be fast on it."""

import torch

# Up to this many tokens, the attention weights are written out and kept for the backward pass. Longer sequences take
# PyTorch's fused attention, whose memory is linear in the tokens.
MOST_TOKENS = 320

# Whether the CPU has instructions for bfloat16 products. Without them, such a product is slower than in float32.
HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
