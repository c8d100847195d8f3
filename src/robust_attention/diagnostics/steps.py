"""The training step, with its data already on the device."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from robust_attention.attention import variant_names
from robust_attention.diagnostics.published import timm_twin
from robust_attention.diagnostics.setting import Setting
from robust_attention.diagnostics.timing import Benchmark, Implementation, agreed, compare, repeated
from robust_attention.models import ImageClassifier, Preprocessing, Segmenter, VisionTransformer
from robust_attention.models.adaptive_softmax import mark_tails_dynamic, tail_rows
from robust_attention.models.decoder import Decoder
from robust_attention.tasks.classification import ClassificationModule
from robust_attention.tasks.language import LanguageModule
from robust_attention.tasks.segmentation import SegmentationModule
from robust_attention.training.adversarial import Adversary
from robust_attention.training.config import AdversarialConfig
from robust_attention.training.optimizer import OptimizerConfig
from robust_attention.training.trainer import Compilation, compiled

Step = Callable[..., Tensor]  # it returns the loss

PUBLISHED_STYLE, TIMM = "RPC in the published style", "timm's softmax ViT"
CLASSES = 1000

RANDOM_METRIC = "random-metric elliptical"
_OTHER_FORMS: dict[str, dict[str, Any]] = {
    "asymmetric rpc": {"name": "rpc", "queries": True},
    RANDOM_METRIC: {"name": "elliptical", "metric": "random"},
}
_SCENE_CLASSES = 150
_TITLES = {"images": "The ViT's", "scenes": "Segmenter's", "text": "The language model's"}
_MODULES: dict[str, Any] = {"images": ClassificationModule, "scenes": SegmentationModule, "text": LanguageModule}


def network_for(task: str, variant: str, setting: Setting) -> Any:
    """`variant` is a variant's name, or one of `_OTHER_FORMS`."""
    torch.manual_seed(0)
    size, attention = setting.size, _OTHER_FORMS.get(variant, {"name": variant})
    if task == "text":
        return Decoder(size.text[0], size.words, attention).to(setting.device)
    if task == "scenes":
        return Segmenter(size.scenes[0], _SCENE_CLASSES, attention).to(setting.device)
    return VisionTransformer(size.images[0], CLASSES, attention).to(setting.device)


def batch_for(task: str, network: Any, setting: Setting, seed: int = 0) -> Sequence[Tensor]:
    torch.manual_seed(seed)
    shape, count = getattr(setting.size, task)
    if task == "text":  # Zipf's law gives the softmax's clusters their real shares.
        ids = (setting.size.words ** torch.rand(count, shape.context + 1)).long() - 1
        targets = ids[:, 1:].contiguous()
        batch = [
            ids[:, :-1],
            targets,
            *tail_rows(network.head.edges, targets.flatten(), setting.trainer.compilation.enabled),
        ]
    else:
        side = shape.image_size
        masks = task == "scenes"
        labels = torch.randint(_SCENE_CLASSES, (count, side, side)) if masks else torch.randn(count, CLASSES).softmax(1)
        batch = [torch.randn(count, 3, side, side), labels]
    batch = [x.to(setting.device) for x in batch]
    mark_tails_dynamic(batch[2:])
    return batch


def _step(network: nn.Module, objective: Any, optimiser: Any, setting: Setting, waits: bool = False) -> Step:
    def step(*batch: Tensor) -> Tensor:
        with setting.autocast():
            loss, _ = objective(network, *batch)
        if waits:
            loss.item()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        if waits:
            setting.wait()
        return loss.detach()

    return step


def own_step(task: str, network: Any, setting: Setting, compilation: Compilation | None = None) -> Step:
    """What a run does, without Lightning."""
    config, options = setting.trainer, OptimizerConfig(name="sgd" if task == "scenes" else "adamw").resolved()
    optimiser = options.build(network, network.no_weight_decay(), config.batch.size, fused=config.fuses_optimizer)
    return _step(network, compiled(_MODULES[task].objective, compilation or config.compilation), optimiser, setting)


def _timm_objective(network: nn.Module, images: Tensor, targets: Tensor) -> tuple[Tensor, None]:
    return cross_entropy(network(images).float(), targets), None


def baseline_step(name: str, setting: Setting) -> tuple[Step, float]:
    """And how far that baseline's logits are from those of our model with the same weights."""
    published, config = name == PUBLISHED_STYLE, setting.trainer
    ours = network_for("images", "rpc" if published else "softmax", setting).eval()
    twin, images = timm_twin(ours).eval(), batch_for("images", ours, setting)[0][:4]
    with torch.no_grad():
        error = agreed(name, [twin(images)], [ours(images)], 0.01)
    fused = config.fuses_optimizer and not published
    optimiser = OptimizerConfig().resolved().build(twin, ours.no_weight_decay(), config.batch.size, fused=fused)
    objective = _timm_objective if published else compiled(_timm_objective, config.compilation)
    return _step(twin.train(), objective, optimiser, setting, waits=published), error


class StepCase:
    """A task's network with one variant, on made-up batches. `bench` times its step, and `doctor` checks its losses."""

    def __init__(self, task: str, variant: str, setting: Setting, compilation: Compilation | None = None) -> None:
        self.network = network_for(task, variant, setting)
        self._task, self._setting = task, setting
        self._step = own_step(task, self.network, setting, compilation)
        # A text's batches differ in their shapes, which a compiled step has to follow.
        self._batches = [batch_for(task, self.network, setting, seed) for seed in range(2 if task == "text" else 1)]
        self._upcoming = cycle(self._batches)

    def step(self) -> Tensor:
        """Trains on the next batch, and returns the loss."""
        return self._step(*next(self._upcoming))

    def eager_loss(self) -> float:
        """The loss on the first batch, without compiling or training."""
        with torch.no_grad(), self._setting.autocast():
            return _MODULES[self._task].objective(self.network, *self._batches[0])[0].item()


def own_implementation(task: str, variant: str, setting: Setting, compilation: Compilation) -> Implementation:
    return _with_memory(repeated(StepCase(task, variant, setting, compilation).step, setting), compilation)


def _with_memory(implementation: Implementation, compilation: Compilation) -> Implementation:
    """A replayed graph allocates nothing, so its peak would mean nothing."""
    return implementation._replace(work=None) if compilation.mode == "graphs" else implementation


def baseline_implementation(name: str, setting: Setting) -> Implementation:
    step, error = baseline_step(name, setting)
    implementation = repeated(partial(step, *batch_for("images", None, setting)), setting, error)
    return _with_memory(implementation, setting.trainer.compilation) if name == TIMM else implementation


def steps(setting: Setting) -> Iterator[Benchmark]:
    variants = setting.variants or [*variant_names(), *_OTHER_FORMS]
    for task in setting.tasks:
        implementations = {
            name: partial(baseline_implementation, name, setting)
            for name in (PUBLISHED_STYLE, TIMM)
            if task == "images"
        }
        compilation = setting.trainer.compilation
        implementations |= {
            variant: partial(own_implementation, task, variant, setting, compilation) for variant in variants
        }
        if setting.on_gpu and compilation.mode == "on" and "rpc" in variants:
            implementations["compile=graphs, rpc"] = partial(
                own_implementation, task, "rpc", setting, Compilation("graphs")
            )
        count = getattr(setting.size, task)[1]
        with torch._dynamo.config.patch(recompile_limit=4 * len(implementations)):  # The variants share one function.
            rows = compare(implementations, setting)
        yield Benchmark(f"step/{task}", f"{_TITLES[task]} step at batch {count}", count, rows)


PLAIN = "no attack"
ATTACK_STEPS = (1, 2, 5)


def _adversarial(attack_steps: int, setting: Setting) -> Implementation:
    network = network_for("images", "rpc", setting)
    step, (images, targets) = own_step("images", network, setting), batch_for("images", network, setting)
    view = Preprocessing(network.shape.image_size)
    model = ImageClassifier(network, list(map(str, range(CLASSES))), view).to(setting.device)
    adversary = Adversary(AdversarialConfig(eps=4 / 255, steps=attack_steps), model, setting.dtype, epochs=1)
    if setting.trainer.compilation.enabled:
        adversary.compile()
    return repeated(lambda: step(adversary.for_training(images, targets, epochs_done=1), targets), setting)


def adversarial_steps(setting: Setting) -> Iterator[Benchmark]:
    if not setting.on_gpu:
        setting = replace(setting, clock=time.process_time)
    implementations = {PLAIN: partial(own_implementation, "images", "rpc", setting, setting.trainer.compilation)}
    implementations |= {f"adversarial.steps={count}": partial(_adversarial, count, setting) for count in ATTACK_STEPS}
    count = setting.size.images[1]
    yield Benchmark("adversarial", f"The RPC ViT's step at batch {count}", count, compare(implementations, setting))
