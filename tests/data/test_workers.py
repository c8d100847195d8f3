"""Loader workers come from a fork server, and still get everything that a fork would have given them."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import types
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver
from pathlib import Path

import numpy as np
import pytest
import torch

from robust_attention.data import workers
from robust_attention.data.images.cropping import CroppedImages
from robust_attention.data.images.splits import ImageData
from robust_attention.data.loading import make_loader
from robust_attention.data.worker_package import Package
from robust_attention.data.workers import start_server
from robust_attention.errors import UserError
from robust_attention.plugins.loading import load_plugins
from tests.commands import TINY, mistake, run, stored
from tests.layouts import split_folders

pytestmark = pytest.mark.slow

_LOCK = threading.Lock()


def loaded(dataset, count=2, workers=1):
    return list(make_loader(dataset, range(count), None, workers, torch.device("cpu")))


class TakesTheLock:
    def __getitem__(self, index):
        return _LOCK.acquire(timeout=5) and _LOCK.release() is None


def test_a_lock_that_a_busy_thread_holds_is_free_in_a_worker():
    done, holding = threading.Event(), threading.Event()

    def keep_busy():
        with _LOCK:
            holding.set()
            while not done.is_set():
                churn = threading.Thread()  # Starting a thread takes the interpreter's lock on thread states.
                churn.start()
                churn.join()
                time.sleep(0.001)

    thread = threading.Thread(target=keep_busy)
    thread.start()
    try:
        holding.wait()
        assert loaded(TakesTheLock(), workers=2) == [True, True]
    finally:
        done.set()
        thread.join()


def test_a_scripts_class_reaches_the_workers_and_the_script_is_not_run_again(monkeypatch):
    source = "FACTOR = 3\nclass Scaled:\n    def __getitem__(self, index):\n        return FACTOR * index\n"
    Path("script.py").write_text("open('ran again', 'w').close()\n" + source)
    script = types.ModuleType("__main__")
    script.__file__ = str(Path("script.py").absolute())
    exec(source, vars(script))
    monkeypatch.setitem(sys.modules, "__main__", script)
    assert loaded(script.Scaled()) == [0, 3]
    assert not Path("ran again").exists()
    assert sys.modules["__main__"] is script


def test_workers_run_a_plugin_and_its_helper_as_they_were_loaded(monkeypatch):
    Path("offsets.py").write_text("OFFSET = 10\n")
    Path("mine.py").write_text(
        "import os\nclass Shifted:\n    def __getitem__(self, index):\n        import offsets\n"
        "        return index + offsets.OFFSET + int(os.environ['MORE'])\n"
    )
    load_plugins("mine.py")
    (plugin,) = (module for name, module in sys.modules.items() if name.startswith("robust_attention_plugin_"))
    Path("offsets.py").write_text("OFFSET = 20\n")
    Path("mine.py").unlink()
    monkeypatch.setenv("MORE", "100")
    assert loaded(plugin.Shifted()) == [110, 111]


USERS_CODE = """
import functools, pathlib, typing
import settings

settings.STRENGTH = 2


class Pair(typing.NamedTuple):
    strength: int
    text: str


class Corrupt(Exception):
    pass


@functools.lru_cache
def text():
    return "cached"


class Samples:
    @functools.cached_property
    def stream(self):
        return pathlib.Path("settings.py").open()

    def __getitem__(self, index):
        if index == 1:
            raise Corrupt("row 1 is corrupt")
        return Pair(settings.strength(), text() + self.stream.read(1))
"""


@pytest.mark.parametrize("is_plugin", [True, False], ids=["plug-in", "script"])
def test_the_users_settings_classes_caches_and_errors_work_in_a_worker(monkeypatch, is_plugin):
    Path("settings.py").write_text("STRENGTH = 0\ndef strength():\n    return STRENGTH\n")
    Path("mine.py").write_text(USERS_CODE)
    monkeypatch.delitem(sys.modules, "settings", raising=False)
    if is_plugin:
        load_plugins("mine.py")
        (module,) = (one for name, one in sys.modules.items() if name.startswith("robust_attention_plugin_"))
    else:
        monkeypatch.syspath_prepend(Path.cwd())
        monkeypatch.setitem(sys.modules, "__main__", module := types.ModuleType("__main__"))
        exec(USERS_CODE, vars(module))
    (sample,) = loaded(module.Samples(), 1)
    assert (type(sample), sample) == (module.Pair, (2, "cachedS"))
    with pytest.raises(module.Corrupt, match="row 1 is corrupt"):
        loaded(module.Samples())
    del sys.modules["settings"]


def test_odd_tensors_arrive_and_a_mapped_file_is_not_copied():
    np.save("tokens.npy", np.arange(100_000).reshape(-1, 4))
    mapped = np.load("tokens.npy", mmap_mode="r")[10::2, 1:3]
    tensors = [torch.arange(2000.0)[None].t(), torch.ones(1, 3)[:, 0], torch.from_numpy(np.zeros(0))]
    with tempfile.TemporaryFile() as file:
        Package([], file)
        empty = file.tell()  # It has the global variables of the tests' modules.
        Package([mapped], file)
        assert file.tell() - 2 * empty < mapped.nbytes / 2
    found = loaded([*tensors, mapped], 4)
    assert all(map(torch.equal, found, [*tensors, torch.tensor(mapped)]))


def test_a_worker_reads_images_from_tar_files():
    run("prepare", split_folders(Path("data")), "packed")
    images = CroppedImages(ImageData(root="packed").validation(), np.array)
    for index, (pixels, label) in enumerate(loaded(images, 6)):
        assert np.array_equal(pixels, images[index][0])
        assert label == index // 2


class FailsToUnpickle:
    def __reduce__(self):
        return int, ("no number",)

    def __getitem__(self, index):
        return index


def test_a_dataset_that_a_worker_cannot_rebuild_is_named():
    with pytest.raises(UserError, match=r"cannot rebuild the dataset \(.*no number"):
        loaded(FailsToUnpickle())


class Large:
    """Gives its last entries, and the megabytes that its worker holds for itself."""

    def __init__(self, count):
        self.names, self.weights = np.full(count, b"n01440764_10026.JPEG"), torch.ones(count, 10, dtype=torch.bfloat16)

    def __getitem__(self, index):
        last = len(set(self.names[::100])), float(self.weights[::100].sum(0)[0] > 0)
        anonymous = Path(f"/proc/{os.getpid()}/smaps_rollup").read_text().partition("Anonymous:")[2]
        return last, int(anonymous.split()[0]) / 1024


@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="needs Linux")
def test_workers_map_a_datasets_arrays_and_hold_no_copy():
    ((_, few),), ((content, many),) = loaded(Large(100), 1), loaded(Large(2_000_000), 1)
    assert content == [1, 1.0]
    assert many - few < 10  # The arrays have 76.


def test_a_dataset_that_cannot_be_pickled_is_named_and_loads_without_workers():
    dataset = TakesTheLock()
    dataset.own_lock = threading.Lock()
    with pytest.raises(UserError, match=r"cannot pickle '_thread.lock'.*data.workers=0"):
        loaded(dataset)
    assert loaded(dataset, workers=0) == [True, True]


def test_a_worker_that_delivers_nothing_is_named_after_a_save(monkeypatch):
    from robust_attention.tasks.classification import ImageDataModule

    def hanging(data, create=ImageDataModule.train_dataloader):
        collate, made = data.collate, []

        def two_batches(samples):
            made.append(None)
            time.sleep(0 if len(made) <= 2 else 600)
            return collate(samples)

        data.collate = two_batches
        return create(data)

    loaded(TakesTheLock())  # The server's imports do not count as a hang.
    monkeypatch.setattr(ImageDataModule, "train_dataloader", hanging)
    monkeypatch.setenv("ROBUST_ATTENTION_LOADER_TIMEOUT", "4")
    message = mistake("train", *TINY, "data.workers=1", "trainer.num_sanity_val_steps=0", run_dir="run")
    assert "Loader worker 0 (pid " in message
    assert "delivered nothing for 4 s" in message
    assert stored("run")["global_step"] == 2


def test_the_programs_own_fork_server_is_left_alone():
    start_server()
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        assert pool.submit(signal.pthread_sigmask, signal.SIG_BLOCK, []).result() == set()


def test_a_server_that_starts_no_worker_is_given_up_on(monkeypatch):
    stuck = forkserver.ForkServer()
    stuck.ensure_running()
    os.kill(stuck._forkserver_pid, signal.SIGSTOP)
    monkeypatch.setattr(workers, "_server", stuck)
    monkeypatch.setenv("ROBUST_ATTENTION_LOADER_TIMEOUT", "1")
    with pytest.raises(UserError, match="did not start within 1 s"):
        loaded([0, 1])
