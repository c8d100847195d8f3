"""Models of timm: as backbones, with their published weights, and with a variant swapped in."""
