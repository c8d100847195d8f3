"""`bench` on a GPU, where it runs in bf16 and has rows that a CPU lacks."""

import pytest
import torch

from robust_attention.diagnostics import operators
from tests.commands import read

pytestmark = pytest.mark.slow


def fake_measurements(monkeypatch):
    monkeypatch.setattr("triton.testing.do_bench_cudagraph", lambda *_, **__: 1.0)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 1)


@pytest.mark.long
def test_every_implementation_agrees_at_the_smoke_size(simulated_gpu):
    parts = "operator", "step"
    options = "size=smoke", "compile=false", "workers=0", "tasks=text", "variants=symmetric", "out=bench.json"
    simulated_gpu.run("bench", *parts, *options, patch=fake_measurements)
    found = {one["key"]: one["rows"] for one in read("bench.json")["comparisons"]}
    assert {row["not_run"] for rows in found.values() for row in rows} == {None, "compile=false"}
    for precision in ("float32", "tf32"):
        assert [row["name"] for row in found[f"operator/text/{precision}"]] == [operators.REFERENCE, operators.KERNEL]
    assert [row["name"] for row in found["step/text"]] == ["symmetric"]
    assert "step/scenes" not in found
