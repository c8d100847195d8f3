"""Draws where a pretrained ViT's class token looks, on a clean photograph and on a corrupted one.

python examples/attention_maps.py maps.png
"""

import sys

import matplotlib.pyplot as plt
import torch
from skimage.data import chelsea
from torch.nn.functional import interpolate

from robust_attention import attention_maps, load_model

VARIANTS, LAYER = ("softmax", "pro"), 3

torch.manual_seed(0)
clean = interpolate(torch.from_numpy(chelsea()).permute(2, 0, 1)[None, :, :, 75:375] / 255, 224, mode="area")
chosen = interpolate((torch.rand(1, 1, 14, 14) < 0.15).float(), 224).bool()
images = torch.cat([clean, torch.where(chosen, torch.rand_like(clean), clean)])

figure, axes = plt.subplots(2, 1 + len(VARIANTS), figsize=(6, 4.2), layout="constrained")
for row, title in enumerate(("clean", "patches of noise")):
    axes[row, 0].imshow(images[row].permute(1, 2, 0))
    axes[row, 0].set_ylabel(title)
for column, variant in enumerate(VARIANTS, 1):
    model = load_model("hf/google/vit-base-patch16-224", attention=variant)
    maps = attention_maps(model, images)
    axes[0, column].set_title(variant)
    for row, weights in enumerate(list(maps.values())[LAYER][:, :, 0, 1:].mean(1)):
        axes[row, column].imshow(weights.view(14, 14), vmin=0)
plt.setp(axes, xticks=[], yticks=[])
figure.savefig(sys.argv[1], dpi=80)
