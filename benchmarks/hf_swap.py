"""Times published models as they are, and with `softmax` swapped in, side by side.

python benchmarks/hf_swap.py
"""

import copy
import statistics
import time

import torch

from robust_attention import from_pretrained, swap_attention

ROUNDS = 15
REAL = torch.arange(64) < torch.arange(33, 65, 4)[:, None]  # 8 sentences of 33 to 61 tokens
INPUTS = {
    "google/vit-base-patch16-224": {"pixel_values": torch.randn(2, 3, 224, 224)},
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": {
        "input_ids": torch.randint(1000, REAL.shape),
        "attention_mask": REAL,
    },
    "distilbert/distilgpt2": {"input_ids": torch.randint(1000, (1, 512)), "use_cache": False},
}


@torch.no_grad()
def seconds(model: torch.nn.Module, inputs: dict) -> float:
    start = time.perf_counter()
    model(**inputs)
    return time.perf_counter() - start


if __name__ == "__main__":
    for name, inputs in INPUTS.items():
        own = from_pretrained(name)
        swapped = copy.deepcopy(own)
        swap_attention(swapped, "softmax")
        ratios = [seconds(swapped, inputs) / seconds(own, inputs) for _ in range(1 + ROUNDS)][1:]
        low, *_, high = statistics.quantiles(ratios, n=5)
        print(f"{name}: {statistics.median(ratios):.2f} times its own time (20-80%: {low:.2f}-{high:.2f})")
