"""Fails when Lightning changes a private name or format that `training/lightning_compat.py` relies on."""

import inspect
import re
from operator import attrgetter

import pytest
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy

from robust_attention.runs.settings import flatten
from robust_attention.training import lightning_compat
from robust_attention.version import PACKAGE

ADVICE = "Lightning has changed; adapt training/lightning_compat.py, and then raise its bound in pyproject.toml."


@pytest.fixture
def trainer():
    return Trainer(accelerator="cpu", logger=False)


@pytest.mark.parametrize(
    ("owner", "name"),
    [("_signal_connector", "register_signal_handlers"), ("fit_loop.epoch_loop", "_broadcast_sigterm_tensor")],
)
def test_the_methods_that_we_switch_off_exist_and_are_called(trainer, owner, name):
    assert callable(getattr(attrgetter(owner)(trainer), name, None)), ADVICE
    callers = inspect.getsource(Trainer) + inspect.getsource(type(trainer.fit_loop.epoch_loop))
    assert f".{name}()" in callers, ADVICE


def test_ddp_wraps_the_model_where_we_expect():
    assert list(inspect.signature(DDPStrategy._setup_model).parameters) == ["self", "model"], ADVICE
    assert "self._setup_model(" in inspect.getsource(DDPStrategy.configure_ddp), ADVICE
    assert DDPStrategy(broadcast_buffers=False)._ddp_kwargs == {"broadcast_buffers": False}, ADVICE


def test_the_loops_counters_have_the_format_that_we_write(trainer):
    checkpoint = {"global_step": 7}
    lightning_compat.set_loop_state(checkpoint, steps_per_epoch=3, accumulation=2)
    state = checkpoint["loops"]["fit_loop"]
    assert flatten(state).keys() <= flatten(trainer.fit_loop.state_dict()).keys(), ADVICE
    trainer.fit_loop.load_state_dict(state)
    assert (trainer.global_step, trainer.current_epoch) == (7, 2), ADVICE


def test_what_we_publish_stays_in_the_trainers_metrics(trainer):
    lightning_compat.publish_metrics(trainer, {"val/top1": 3.0})
    lightning_compat.show_in_progress_bar(trainer, "loss", 2.0)
    assert (trainer.callback_metrics, trainer.progress_bar_metrics) == ({"val/top1": 3.0}, {"loss": 2.0}), ADVICE


def test_no_other_module_uses_a_private_name_of_lightnings():
    private = re.compile(r"(trainer|strategy|loop)\._|\.fit_loop|from lightning\S* import .*\b_[a-zA-Z]")
    assert [file.name for file in PACKAGE.rglob("*.py") if private.search(file.read_text())] == ["lightning_compat.py"]
