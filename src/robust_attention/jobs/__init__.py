"""One job of `train` or `eval`, from a typed config. Nothing here knows Hydra."""
