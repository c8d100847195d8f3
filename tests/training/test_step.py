"""What makes a step fast, as far as that shows without a clock."""

import itertools
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from robust_attention.attention import variant_names
from robust_attention.diagnostics.setting import setting_here
from robust_attention.diagnostics.steps import batch_for, network_for
from robust_attention.models.blocks import set_activation_checkpointing
from robust_attention.tasks.classification import ClassificationModule
from robust_attention.tasks.language import LanguageModule
from robust_attention.tasks.segmentation import SegmentationModule
from robust_attention.training.callbacks import cost
from robust_attention.training.callbacks.monitor import Monitor
from tests.commands import TINY, TINY_LM, TINY_SEGMENTER, WHOLE_RECIPE, curves, mistake, only_in_ci, run, stored
from tests.layouts import corpus, scene_folders
from tests.processes import Blow, launch, succeed

MODULES = {"images": ClassificationModule, "scenes": SegmentationModule, "text": LanguageModule}


@pytest.mark.parametrize(
    ("task", "variant"),
    only_in_ci(
        list(itertools.product(MODULES, ["softmax", "symmetric", "rpc", "elliptical", "fourier", "scaled"])),
        [*((task, "rpc") for task in MODULES), ("images", "softmax"), ("text", "elliptical")],
    ),
)
def test_the_loss_is_one_graph(task, variant):
    assert variant in variant_names()
    with setting_here("smoke") as (_, setting):
        network = network_for(task, variant, setting)
        batch, objective = batch_for(task, network, setting), MODULES[task].objective
    set_activation_checkpointing(network, task == "images")
    torch.compiler.reset()
    losses = []
    for function in (objective, torch.compile(objective, fullgraph=True, backend="eager")):
        torch.manual_seed(0)
        losses.append(function(network, *batch)[0])
    torch.testing.assert_close(*losses)


def test_the_language_model_compiles_once(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, fullgraph=True, backend=backend))
    torch.compiler.reset()
    data = f"data.root={corpus(Path('text'))}"
    run("train", *TINY_LM, data, "attention=softmax", "trainer.max_steps=8", compile="true")
    assert len(graphs) == 1


def test_the_seeds_of_a_sweep_share_one_compilation(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, fullgraph=True, backend=backend))
    torch.compiler.reset()
    short = *TINY, "model.depth=1", "trainer.max_steps=2", "suites.clean.samples=2", "adversarial.eps=1/255"
    run("train", "-m", *short, "adversarial.val_steps=1", "attention=rpc,softmax", "seed=0,1", compile="true")
    assert len(graphs) == 2 * 2  # For each variant, the loss and the attack's forward pass.


class Waits(TorchDispatchMode):
    """Notes the operations for which a host would wait on a GPU, on anything that came from the weights."""

    def __init__(self):
        super().__init__()
        self.found, self.on_device = [], []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        given = [x for x in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(x)]
        known = {id(x) for x in self.on_device}
        result = function(*arguments, **options or {})
        if any(isinstance(x, torch.nn.Parameter) or id(x) in known for x in given):
            self.on_device += torch.utils._pytree.tree_leaves(result)
            masked = "index" in str(function) and any(x.dtype == torch.bool for x in given)
            if masked or any(word in str(function) for word in ("local_scalar", "nonzero", "masked_select")):
                self.found.append(str(function))
        return result


@pytest.mark.parametrize("task", MODULES)
def test_no_step_reads_from_the_device(task, monkeypatch):
    words = {
        "images": lambda: (*TINY, "augment=deit", "data.pipeline=hybrid"),
        "scenes": lambda: (*TINY_SEGMENTER, f"data.root={scene_folders(Path('ade'), (30, 1))}"),
        "text": lambda: (*TINY_LM, f"data.root={corpus(Path('text'))}"),
    }[task]()
    waits, start = Waits(), Monitor.on_train_batch_start

    def watch_third_step(monitor, trainer, module, *arguments):
        if trainer.global_step == 2:
            waits.__enter__()
        elif trainer.global_step == 3:
            next(module.parameters()).sum().item()  # The one wait, which shows that the watch works.
            waits.__exit__(None, None, None)
        start(monitor, trainer, module, *arguments)

    monkeypatch.setattr(Monitor, "on_train_batch_start", watch_third_step)
    run("train", *words, "trainer.max_steps=4", "ema.enabled=true", "trainer.gradient_clip_val=1")
    assert waits.found == ["aten._local_scalar_dense.default"]


@pytest.mark.slow
@pytest.mark.long
def test_a_compiled_run_keeps_its_keys_and_resumes_to_the_bit_on_two_ranks():
    words = *WHOLE_RECIPE, "model.depth=1", "attention.iterations=2", "trainer.gradient_clip_val=0.1", "compile=true"
    assert "Step: compiled" in succeed("train", *words, ranks=2, run_dir="unbroken")
    launch("train", *words, ranks=2, blow=Blow("batch", 4, signal.SIGTERM), run_dir="run")
    succeed("train", *words, ranks=2, run_dir="run")
    for key in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(stored("run")[key], stored("unbroken")[key], atol=0, rtol=0)
    run("train", *words, "compile=false", run_dir="eager")
    assert stored("eager")["state_dict"].keys() == stored("run")["state_dict"].keys()
    assert stored("run")["optimizer_states"][0]["param_groups"][0]["fused"]


def test_a_run_logs_its_speed_and_refuses_what_it_cannot_compile(trained_run):
    rows = [row for row in curves(trained_run) if row["train/loss"]]
    assert all(float(row["speed/samples_per_second"]) > 0 < float(row["speed/data_wait_share"]) <= 1 for row in rows)
    assert "one of auto, graphs" in mistake("train", *TINY, compile="max")
    assert "needs CUDA" in mistake("train", *TINY, compile="graphs")


@pytest.mark.parametrize(("waited", "warnings"), [(4, 0), (10, 1)])
def test_a_lasting_wait_for_data_gets_advice_once(monkeypatch, waited, warnings):
    clock, said = SimpleNamespace(now=0), []
    monkeypatch.setattr(cost, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(cost.log, "warning", lambda *arguments: said.append(arguments[1:]))
    meter = cost.Throughput(lambda: "advice")
    for stretch in range(8):
        clock.now += 40
        found = meter.read(200, waited if stretch else 40)
    assert found == {"speed/samples_per_second": 5, "speed/data_wait_share": waited / 40}
    assert said == [(25, "advice")] * warnings
