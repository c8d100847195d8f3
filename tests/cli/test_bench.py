from pathlib import Path

import pytest
import torch

from robust_attention.cli import main
from robust_attention.diagnostics import commands, cpu_time, operators, published
from robust_attention.diagnostics.setting import setting_here
from robust_attention.diagnostics.targets import ratios
from robust_attention.diagnostics.timing import Implementation, compare, repeated
from tests.commands import CHECKOUT, mistake, read, run

QUICK = "size=smoke", "compile=false", "workers=0"


@pytest.mark.slow
@pytest.mark.long
def test_every_part_is_recorded(monkeypatch):
    def in_this_process(command, *words, succeeds=True):
        main(command, words)

    monkeypatch.setattr(commands, "_run", in_this_process)
    parts = "operator", "scaling", "fourier", "step", "pipeline", "train", "eval", "cpu", "cpu_rpc"
    run("bench", *parts, *QUICK, out="bench.json")
    results = read("bench.json")
    keys = [one["key"] for one in results["comparisons"]]
    assert tuple(dict.fromkeys(key.partition("/")[0] for key in keys)) == parts[:-1]
    assert keys[-1] == "cpu/step"  # the last of cpu_rpc
    rows = [row for one in results["comparisons"] for row in one["rows"]]
    assert all(row["not_run"] or row["p20"] <= row["median"] <= row["p80"] for row in rows)
    assert {row["name"] for row in rows if row["not_run"]} <= {
        operators.KERNEL,
        "that loop, compiled",
        "the reference, compiled",
        cpu_time.DALI,
    }
    assert len(results["ratios"]) >= 10
    assert {one["met"] for one in results["ratios"]} == {None}


def test_a_plug_ins_variant_is_timed_and_the_result_can_be_drawn_again():
    plugin = f"plugins={CHECKOUT / 'examples/gated.py'}"
    run("bench", "step", *QUICK, plugin, "tasks=text", "variants=[gated,softmax]", out="bench.json")
    (comparison,) = read("bench.json")["comparisons"]
    assert [row["name"] for row in comparison["rows"] if row["seconds"]] == ["gated", "softmax"]

    Path("bench.png").unlink()
    assert comparison["title"] in run("bench", "step", show="bench.json")
    assert Path("bench.png").read_bytes().startswith(b"\x89PNG")
    assert "give a new file" in mistake("bench", out="bench.json")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("kernel", "choose from operator"),
        ("operator plugins=mine.py", "plugins is only for step"),
        ("operator images=absent", "no images in absent"),
        ("operator size=tiny", "size is 'tiny'; choose from auto, full, small, smoke"),
        ("operator rounds=0", "rounds is 0; give a whole number of at least 1"),
        ("operator tasks=[text,sound]", "give one of images, scenes, text, or a list of those"),
    ],
)
def test_a_bad_option_is_named(words, message):
    assert message in mistake("bench", *words.split())


def test_an_implementation_that_disagrees_is_not_timed(monkeypatch):
    monkeypatch.setattr(published, "ITERATIONS", 1)
    assert "'the loop as published' is" in mistake("bench", "operator", *QUICK, "tasks=text")


def test_implementations_take_turns_and_one_without_memory_keeps_its_row():
    order = []

    def exhausted():
        raise torch.OutOfMemoryError

    with setting_here("small") as (_, setting):
        implementations = {name: lambda name=name: Implementation(lambda: order.append(name) or 1.0) for name in "ab"}
        rows = compare(implementations | {"c": exhausted}, setting)
    assert ("".join(order), rows[2].not_run) == ("ab" * 5, "out of memory")


def test_peak_memory_is_the_most_held_at_once():
    with setting_here("smoke") as (_, setting):

        def work():
            for _ in range(3):
                torch.stack([torch.ones(2**18, device=setting.device)] * 2)

        assert compare({"work": lambda: repeated(work, setting)}, setting)[0].peak_mib == pytest.approx(3, abs=0.01)


def test_a_ratio_is_the_baselines_time_over_ours():
    medians = {"rpc": 2.0, "symmetric": 1.0, "RPC in the published style": 14.0}
    rows = [{"name": name, "seconds": [median], "median": median} for name, median in medians.items()]
    found = ratios({"device": "cuda", "size": "full", "comparisons": [{"key": "step/images", "rows": rows}]})
    assert [(one["ratio"], one["met"]) for one in found] == [(7, True), (0.5, False)]


def test_memory_is_freed_before_a_child_trains(monkeypatch):
    calls = []
    with setting_here("smoke") as (_, setting):
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append("free"))
        monkeypatch.setattr(commands, "_run", lambda *_: calls.append("start"))
        monkeypatch.setattr(commands, "_logged_seconds", lambda *_: 1.0)
        commands._train("timm", setting.scratch, setting)
    assert calls == ["free", "start"]
