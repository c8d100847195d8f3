"""Seeds the generators that augmentation libraries draw from."""

import random

import numpy as np
import torch


def seed_cpu(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
