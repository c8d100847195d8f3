"""Attacks two adversarially trained networks on all of CIFAR-10's test images, beside their published scores.

usage: python benchmarks/robust_resnets.py WEIGHTS CIFAR10

WEIGHTS is a folder with resnet2b.safetensors and resnet4b.safetensors, from Verified-Intelligence/alpha-beta-CROWN.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from robust_attention import evaluate

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
PUBLISHED = {"resnet2b": 54.82, "resnet4b": 61.41}  # at 2/255
ATTACKS = {
    "cascade": ["suite=cascade", "suites.cascade.eps=2/255"],
    "pgd": ["suite=pgd", "suites.pgd.eps=2/255"],
    "pgd, last step": ["suite=pgd", "suites.pgd.eps=2/255", "suites.pgd.early_stop=false"],
}


class PublishedResNet(torch.nn.Module):
    """An adversarially trained network of Wang et al., arXiv:2103.06624, from its weights."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.weights = load_file(file)
        self.blocks = sorted({name[:8] for name in self.weights if name.startswith("layer")})

    def layer(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        if weight.ndim == 2:
            return torch.nn.functional.linear(x.flatten(1), weight, bias)
        return torch.nn.functional.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)

    def forward(self, images: Tensor) -> Tensor:
        mean, std = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616]])[..., None, None]
        x = self.layer("conv1", (images - mean) / std, 2).relu()
        for block in self.blocks:
            stride = 2 if block.endswith("0") else 1
            shortcut = self.layer(f"{block}.shortcut.0", x, 2) if stride == 2 else x
            x = (self.layer(f"{block}.conv2", self.layer(f"{block}.conv1", x, stride).relu()) + shortcut).relu()
        return self.layer("linear2", self.layer("linear1", x).relu())


def main(weights: str, data: str) -> None:
    torch.set_num_threads(1)
    lines = []
    for name, published in PUBLISHED.items():
        network = PublishedResNet(Path(weights, f"{name}.safetensors"))
        lines.append(f"{name}, published: {published:.2f}")
        for attack, words in ATTACKS.items():
            with tempfile.TemporaryDirectory() as folder:
                start = time.process_time()
                settings = "task=cifar10", f"data.root={data}", "data.workers=0", f"runs_root={folder}"
                scores = evaluate(network, *settings, *words, classes=CLASSES, image_size=32)
            top1 = scores.set_index("metric").value["top1"]
            lines.append(f"{name}, {attack}: {top1:.2f} in {time.process_time() - start:.0f} s")
    print("\n".join(lines))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
