"""Imported by the servers that tests fork their jobs from. It does once what would cost each job a second or more."""

import gc

from robust_attention.config.composing import compose
from tests import config_cache

config_cache.install()
gc.set_threshold(100_000)  # As the commands do.
for task in ("digits", "imagenet", "wikitext103", "ade20k", "cifar10"):
    compose("train", [f"task={task}"])
compose("train", [])
compose("eval", ["checkpoint=run"])
gc.freeze()  # Or each child's first collection would copy all of the server's memory.
