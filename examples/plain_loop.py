"""A variant in your own model and training loop, with no Lightning and no Hydra.

python examples/plain_loop.py rpc
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from robust_attention.attention import AttentionLayer, AttentionPlan, Site


class RowReader(nn.Module):
    """Reads each of an 8 × 8 digit's rows as a token."""

    def __init__(self, variant: str, depth: int = 2, width: int = 32) -> None:
        super().__init__()
        plan = AttentionPlan(depth, variant)
        self.embed, self.head = nn.Linear(8, width), nn.Linear(8 * width, 10)
        self.layers = nn.ModuleList(AttentionLayer(Site(2, width // 2, 8, layer), plan) for layer in range(depth))

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        x, carry, auxiliary_loss = self.embed(rows), None, rows.new_zeros(())
        for layer in self.layers:
            attended, carry = layer(x, carry=carry)  # Some variants need what the layer before has left in `carry`.
            x = x + attended.output
            if attended.auxiliary_loss is not None:
                auxiliary_loss = auxiliary_loss + attended.auxiliary_loss
        return self.head(x.flatten(1)), auxiliary_loss


def main(variant: str = "rpc") -> float:
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32) / 16, torch.tensor(digits.target)
    model = RowReader(variant)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(200):
        batch = torch.randint(1500, (64,))
        logits, auxiliary_loss = model(images[batch])
        optimizer.zero_grad()
        (nn.functional.cross_entropy(logits, labels[batch]) + auxiliary_loss).backward()
        optimizer.step()
    return (model.eval()(images[1500:])[0].argmax(1) == labels[1500:]).float().mean().item()


if __name__ == "__main__":
    print(f"Accuracy on held-out digits: {main(*sys.argv[1:]):.1%}")
