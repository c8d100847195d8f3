import gc
import os
import sys
from pathlib import Path

import pytest
import torch

from robust_attention.plugins.registry import Registry

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from robust_attention import tasks  # noqa: F401  (its registry has to exist)
from robust_attention.plugins import helpers as plugin_helpers
from robust_attention.plugins import loading as plugins
from robust_attention.robustness.suites import base
from robust_attention.runs import metrics
from tests.commands import REHEARSAL, SAMPLES, TINY, run

_HAS_GPU = torch.cuda.is_available()


def pytest_configure():
    gc.set_threshold(100_000)  # As the commands do. Each collection would go through the millions of imported objects.
    if _HAS_GPU:
        torch.cuda.init()  # CUDA reads CUDA_VISIBLE_DEVICES once, which must not be while a test has the GPU hidden.


def pytest_collection_modifyitems(items):
    if "ROBUST_ATTENTION_TEST_CLUSTER" not in os.environ:
        for item in items:
            if item.get_closest_marker("slurm"):
                item.add_marker(pytest.mark.skip(reason="needs the scheduler of `make test-slurm`"))
    if not _HAS_GPU:
        for item in items:
            rehearsed = REHEARSAL and item.path.parent.name == "gpu"
            if item.get_closest_marker("gpu") and not rehearsed:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()


def _may_use_gpu(item):
    about_operators = item.path.is_relative_to(Path(__file__).parent / "ops")
    return about_operators or item.get_closest_marker("gpu") is not None or "device" in item.fixturenames


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hides the GPU from a test, and from the processes that it starts, so that `auto` means the CPU on any machine.

    The exceptions are tests/ops, tests marked `gpu`, and those that take `device`. This is a hook and not a fixture,
    because it has to cover the fixtures of wider scope too.
    """
    with pytest.MonkeyPatch.context() as patch:
        if _HAS_GPU and not _may_use_gpu(item):
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(torch.cuda, "device_count", lambda: 0)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return (yield)


@pytest.fixture
def device():
    """The GPU if there is one. Triton's kernels run on this device, and on no other."""
    return torch.device("cuda" if _HAS_GPU else "cpu")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """Tests neither read nor fill the user's caches of data. Downloaded models are shared."""
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROBUST_ATTENTION_CACHE", str(cache))
        patch.setenv("HF_DATASETS_CACHE", str(cache / "datasets"))
        patch.setenv("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        patch.delenv("DATA_ROOT", raising=False)
        patch.setenv("ROBUST_ATTENTION_SITE", str(cache / "site.sh"))
        (cache / "site.sh").touch()
        yield


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def forget_plugins(monkeypatch):
    """What a test registers ends with it. Calling this is like starting another process."""
    tables = [(registry, "classes") for registry in Registry.instances]
    tables += [(base, "_extended"), (metrics, "_registered")]
    tables += [(plugins, name) for name in ("_origins", "_imported", "_first_code")]
    built_in = [dict(getattr(owner, name)) for owner, name in tables]

    def start_afresh():
        for (owner, name), entries in zip(tables, built_in, strict=True):
            monkeypatch.setattr(owner, name, dict(entries))
        for name in [name for name in sys.modules if name.startswith("robust_attention_plugin_")]:
            del sys.modules[name]
        plugin_helpers.forget_helpers()
        monkeypatch.setattr(
            sys, "path", [folder for folder in sys.path if folder not in plugin_helpers._plugin_folders]
        )

    start_afresh()
    return start_afresh


@pytest.fixture(scope="session")
def sample_data():
    if SAMPLES is None:
        pytest.skip("set ROBUST_ATTENTION_SAMPLES to a folder with data/imagenet_samples and data/tiny_imagenet_10")
    return SAMPLES / "data"


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """A small RPC model that has learnt the digits. Tests that write to it copy it first."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    run("train", *TINY, "model.width=32", "trainer.max_epochs=8", "ema.enabled=true", "ema.decay=0.9", run_dir=folder)
    return folder
