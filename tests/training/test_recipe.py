import csv
import math
from types import SimpleNamespace

import pytest
import torch
from timm.layers import DropPath

from robust_attention import load_model
from robust_attention.models import VisionTransformer
from robust_attention.models.vit import ViTConfig
from robust_attention.tasks.classification import ClassificationModule
from robust_attention.training.devices import choose_precision
from robust_attention.training.optimizer import OptimizerConfig
from robust_attention.training.trainer import BatchPlan
from tests.commands import TINY, read, run


@pytest.mark.parametrize(("ranks", "per_device", "accumulation"), [(1, 256, 4), (2, 256, 2), (4, 256, 1), (8, 128, 1)])
def test_accumulation_follows_from_the_global_batch(ranks, per_device, accumulation):
    plan = BatchPlan.fit(1024, ranks, 256)
    assert (plan.per_device, plan.accumulation) == (per_device, accumulation)


def test_only_weight_matrices_decay_and_the_rate_is_scaled():
    model = VisionTransformer(ViTConfig(depth=1), 10, {"name": "rpc"})
    groups = OptimizerConfig().resolved().build(model, model.no_weight_decay(), 1024).param_groups
    decay = {id(weight): group["weight_decay"] for group in groups for weight in group["params"]}
    layers = ["patch_embed.proj", "head", *(f"blocks.0.{n}" for n in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"))]
    for name, weight in model.named_parameters():
        assert decay[id(weight)] == (0.05 if name.removesuffix(".weight") in layers else 0), name
    assert {group["lr"] for group in groups} == {1e-3}


@pytest.mark.parametrize(("major", "precision"), [(7, "16-mixed"), (8, "bf16-mixed")])
def test_precision_follows_the_gpu(monkeypatch, major, precision):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    assert choose_precision("auto", torch.device("cuda")) == precision


def test_the_rate_warms_up_and_then_follows_a_cosine():
    words = "trainer.max_epochs=4", "trainer.limit_train_batches=3", "trainer.log_every_n_steps=1", "batch_size=32"
    printed = run("train", *TINY, *words, run_dir="run")
    with open("run/logs/version_0/metrics.csv") as log:  # noqa: PTH123
        rows = [row for row in csv.DictReader(log) if row["lr"]]
    warm = [1e-6 + (1e-3 - 1e-6) * step / 3 for step in range(3)]
    cosine = [1e-5 + (1e-3 - 1e-5) * (1 + math.cos(math.pi * step / 12)) / 2 for step in range(3, 12)]
    assert [float(row["lr"]) for row in rows] == pytest.approx(warm + cosine)
    assert all(0 <= float(row["train/layer0/shrinkage_share"]) < 1 for row in rows)
    assert "Effective batch: 32" in printed
    assert "Learning rate: 0.001" in printed
    assert printed.count("RPC backend: reference") == 1


def test_random_masks_differ_between_seeds_and_steps(monkeypatch):
    masks, forward = [], DropPath.forward

    def watched(self, x):
        out = forward(self, x)
        if self.training and self.drop_prob and len(x) > 1:  # The kernel check runs one sample.
            masks.append(tuple(out.flatten(1).any(1).tolist()))
        return out

    monkeypatch.setattr(DropPath, "forward", watched)
    for seed in (0, 1):
        run("train", *TINY, "model.drop_path=0.5", "trainer.max_steps=2", "max_device_batch=32", seed=seed)
    assert len(set(masks)) == len(masks) == 16


def test_accumulation_gives_the_update_of_the_whole_batch():
    # A large epsilon keeps Adam from magnifying rounding errors in gradients near zero.
    for most in (64, 16):
        run("train", *TINY, "trainer.max_steps=3", "optim.eps=0.01", max_device_batch=most, run_dir=f"run{most}")
    torch.testing.assert_close(*(load_model(f"run{most}").state_dict() for most in (64, 16)), atol=1e-7, rtol=1e-5)


def test_the_moving_average_moves_once_a_step():
    common = *TINY, "trainer.max_steps=1", "ema.enabled=true", "optim.warmup_epochs=0", "max_device_batch=16"
    for name, decay in (("half", 0.5), ("most", 0.75)):
        run("train", *common, f"ema.decay={decay}", run_dir=name)
    raw, half, most = (
        load_model(name, weights=kind).network.head.weight
        for name, kind in (("half", "raw"), ("half", "ema"), ("most", "ema"))
    )
    assert not torch.equal(raw, half)
    torch.testing.assert_close(most - raw, 1.5 * (half - raw))


def test_peak_memory_follows_the_batch_and_not_what_ran_before():
    for name, most in (("whole", 64), ("quarter", 16), ("again", 64)):
        run("train", *TINY, "trainer.max_steps=2", max_device_batch=most, run_dir=name)
    whole, quarter, again = (
        read(f"{n}/results.json")["training"]["peak_memory_mib"] for n in ("whole", "quarter", "again")
    )
    assert whole == pytest.approx(again, rel=0.01)
    assert 2 * quarter < whole < 4 * quarter


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("32-true", torch.float32)])
def test_the_step_runs_in_the_chosen_precision(monkeypatch, precision, dtype):
    seen, objective = [], ClassificationModule.objective

    def watching(network, images, targets):
        with network.head.register_forward_hook(lambda _module, _inputs, logits: seen.append(logits.dtype)):
            return objective(network, images, targets)

    monkeypatch.setattr(ClassificationModule, "objective", staticmethod(watching))
    assert precision in run("train", *TINY, "trainer.max_steps=2", f"trainer.precision={precision}", run_dir="run")
    assert seen == [dtype, dtype]
