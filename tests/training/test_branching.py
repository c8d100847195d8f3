import json
from pathlib import Path

import torch

from tests.commands import TINY, WHOLE_RECIPE, mistake, read, run, stored

SHORT = *TINY, "trainer.max_steps=1", "suites.clean.samples=8"


def test_a_branch_with_the_whole_state_goes_on_as_its_parent_did():
    run("train", *WHOLE_RECIPE, keep_every=1, run_dir="parent")
    branch = "init_from=parent/checkpoints/epoch1.ckpt", "init_state=all"
    assert "resuming from step 3" in run("train", *WHOLE_RECIPE, *branch, run_dir="same")
    for key in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(stored("same")[key], stored("parent")[key], atol=0, rtol=0)
    assert read("same/results.json")["parent"]["step"] == 3

    run(
        "train",
        *WHOLE_RECIPE,
        *branch,
        "optim.lr=1e-4",
        "optim.weight_decay=0.5",
        "optim.min_lr=1e-7",
        run_dir="changed",
    )
    decayed = stored("changed")["optimizer_states"][0]["param_groups"][1]
    assert decayed["weight_decay"] == 0.5
    assert decayed["lr"] < stored("parent")["optimizer_states"][0]["param_groups"][1]["lr"] / 10
    assert "raise trainer.max_epochs" in mistake("train", *WHOLE_RECIPE, "init_from=parent", "init_state=all")
    assert "exactly its tensors" in mistake("train", *WHOLE_RECIPE, *branch, "attention=scaled")

    refusal = mistake("train", *WHOLE_RECIPE, "optim.lr=1e-4", "attention.lam=2", run_dir="parent")
    assert all(text in refusal for text in ("optim.lr was", "attention.lam was", "add init_from=parent, and"))


def test_a_snapshot_is_a_row_of_its_own():
    run("train", *WHOLE_RECIPE, keep_every=1, run_dir="run")
    run("eval", checkpoint="run/checkpoints/epoch*.ckpt")
    printed = run("report", "run")
    assert all(f"rpc (epoch{epoch} weights)" in printed for epoch in (1, 2, 3))
    assert "Left out" not in printed


def test_a_form_of_a_variant_finds_the_parent_of_that_form():
    sweep = "-m", *SHORT, "attention=elliptical", "attention.metric=estimated,random"
    run("train", *sweep, runs_root="parents")
    run("train", *sweep, init_from="parents", runs_root="children")
    children = [read(file) for file in Path("children").rglob("results.json")]
    pairs = {(child["attention"].get("metric"), "random" in child["parent"]["source"]) for child in children}
    assert pairs == {(None, False), ("random", True)}


def test_a_sweep_pairs_each_variant_and_seed_with_its_parent():
    sweep = "-m", *SHORT, "attention=rpc,symmetric", "seed=0,1"
    run("train", *sweep, runs_root="parents")
    run("train", *sweep, init_from="parents", runs_root="children")
    children = [read(file) for file in Path("children").rglob("results.json")]
    assert len({child["parent"]["source"] for child in children}) == 4
    for child in children:
        assert f"/{child['attention']['name']}-" in child["parent"]["source"]
        assert child["parent"]["seed"] == child["seed"]
    assert "(1 seed)" not in run("report", "children")
    assert "no saved run of attention=rpc seed=2" in mistake("train", *SHORT, init_from="parents", seed=2)

    (first,) = Path("children").glob("digits/rpc-*/seed0")
    (other,) = Path("parents").glob("digits/rpc-*/seed1")
    assert "started from other weights" in mistake("train", *SHORT, init_from=other, run_dir=first)

    (other / "status.json").write_text(json.dumps(read(other / "status.json") | {"total_steps": 9}))
    assert "is at step 1 of 9. Let it finish" in mistake("train", *SHORT, init_from="parents", seed=1)
