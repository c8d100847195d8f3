"""No key of a recipe is decoration: each one moves the trained weights."""

from pathlib import Path

import pytest

from robust_attention.config.composing import compose
from robust_attention.runs.exports import state_hash
from robust_attention.runs.settings import flatten
from tests.commands import TINY, TINY_LM, TINY_SEGMENTER, run, stored
from tests.layouts import corpus, scene_folders

pytestmark = pytest.mark.long

SHORT = "trainer.max_steps=4", "trainer.limit_val_batches=1", "suites.clean.samples=2", "optim.warmup_epochs=0"
BLOCKS = "model.width=32 model.depth=3 model.heads=2 model.mlp_ratio=1 model.dropout=0.3 model.attention_dropout=0.3"
RATES = "optim.lr=0.01 optim.reference_batch=7 optim.weight_decay=0.5 optim.min_lr=1e-4 optim.warmup_lr=1e-4"
# tests/training/test_optimisers.py has these.
OWN_TESTS = [f"optim.{key}" for key in ("name", "schedule", "decay_epochs", "decay_milestones", "decay_rate")]
CHANGES = {
    "images": f"{BLOCKS} {RATES} optim.warmup_steps=3 optim.warmup_epochs=1 optim.betas=[0.5,0.5] optim.eps=0.1 "
    "model.image_size=16 model.patch_size=4 model.drop_path=0.5 model.init=timm augment.crop_scale=[0.3,0.4] "
    "augment.flip=0 augment.rand_augment=null augment.color_jitter=0.4 augment.erasing=1 augment.mixup=0 "
    "augment.cutmix=0 augment.label_smoothing=0 augment.repeats=1 attention.layers=all attention.share_qk=false "
    "attention.iterations=2 attention.lam=0.2 attention.threshold=pcp",
    "text": f"{BLOCKS} model.context=4 model.cutoffs=[5]",
    "scenes": f"{RATES} optim.momentum=0 optim.power=2 model.decoder_depth=1 model.decoder_dropout=0.5 "
    "attention.decoder_layers=[] attention.decoder_share_qk=false augment.scale=[1,1] augment.flip=0 "
    "augment.photometric=false augment.largest_class_share=0.1",
}


@pytest.mark.parametrize("task", CHANGES)
def test_each_key_moves_the_weights(task):
    words = {
        "images": (*TINY, "augment=deit", "batch_size=8", "attention.lam=0.1"),
        "text": (*TINY_LM, f"data.root={corpus(Path('text'))}"),
        "scenes": (*TINY_SEGMENTER, "optim=segmenter", f"data.root={scene_folders(Path('ade'))}"),
    }[task]
    words = [word for word in (*words, *SHORT) if word != "optim=small"]
    known = {change.partition("=")[0] for changes in CHANGES.values() for change in changes.split()}
    keys = {
        key for key in flatten(compose("train", words)[0].config) if key.startswith(("model", "optim", "aug", "att"))
    }
    assert keys - known <= {"attention.name", "attention.backend", *OWN_TESTS}

    hashes = {}
    for number, change in enumerate(["seed=0", *CHANGES[task].split()]):
        warm_up = "optim.warmup_steps=0" if "warmup_epochs" in change else "optim.warmup_steps=1"
        run("train", *words, warm_up, change, run_dir=f"run{number}")
        hashes[change] = state_hash(stored(f"run{number}")["state_dict"])
    assert [change for change, found in hashes.items() if found == hashes["seed=0"]] == ["seed=0"]
