"""Our ViT as a backbone of mmsegmentation. A config names this module in its `custom_imports`."""

import logging
from collections.abc import Mapping
from typing import Any

from mmengine.logging import print_log
from mmengine.model import BaseModule
from mmseg.registry import MODELS
from torch import Tensor

from robust_attention.errors import UserError
from robust_attention.models.parents import Parent
from robust_attention.models.transfer import transfer_weights
from robust_attention.models.vit import VisionTransformer, ViTConfig
from robust_attention.options import from_options


@MODELS.register_module()
class RobustAttentionViT(BaseModule):
    """Gives one feature map, [B, width, H / patch_size, W / patch_size], for images of any size.

    Args:
        attention: the `attention.*` options, with the variant's `name`.
        init_from: a run, a checkpoint or `timm/<name>`, which `init_weights` loads.
        pretrained: the same; mmsegmentation passes its model's option of that name on.
        shape: the `model.*` options.
    """

    def __init__(
        self, attention: Mapping[str, Any], init_from: str | None = None, pretrained: str | None = None, **shape: Any
    ) -> None:
        super().__init__()
        if init_from and pretrained:
            raise UserError("The backbone has init_from, and its model has pretrained; set the latter to None.")
        self.network = VisionTransformer(from_options(ViTConfig, "backbone", shape), 0, attention)
        self._init_from = init_from or pretrained

    def init_weights(self) -> None:
        if self._init_from is not None:
            parent = Parent.load(self._init_from)
            transfer = transfer_weights(parent.model.network, self.network)
            levels = {
                name: [round(255 * x, 3) for x in values] for name, values in parent.model.normalisation().items()
            }
            print_log(f"{self._init_from}: {transfer}. They expect RGB, with {levels}.", "current", logging.INFO)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        features, extras = self.network.feature_map(images)
        if self.training and extras.auxiliary_loss is not None:
            raise UserError("mmsegmentation takes no loss from a backbone; train this variant with task=ade20k.")
        return (features.contiguous(),)
