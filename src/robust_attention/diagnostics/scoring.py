"""One cell of ImageNet-C, as `eval` scores it and as a plain loop round the same model does."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from robust_attention.data.images.folders import read_class_folders
from robust_attention.diagnostics import synthetic
from robust_attention.diagnostics.setting import Setting
from robust_attention.diagnostics.timing import Comparison, Implementation, agreed, compare
from robust_attention.distributed.collectives import Ranks
from robust_attention.models import ImageClassifier, Preprocessing, VisionTransformer
from robust_attention.robustness.image_cells import ImageCell
from robust_attention.robustness.suites.imagenet_c import AsPublished
from robust_attention.robustness.trials import EvalContext

PLAIN_LOOP, EVAL = "a plain ImageFolder loop", "eval"


def _plain(network: torch.nn.Module, view: Preprocessing, setting: Setting) -> Tensor:
    resize = transforms.Resize(view.image_size, transforms.InterpolationMode.BICUBIC)
    transform = transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(view.mean, view.std)])
    images, confidence = ImageFolder(synthetic.corruption_cell(setting), transform), []
    for batch, _ in DataLoader(
        images, EvalContext.batch_size, num_workers=setting.trainer.workers, pin_memory=setting.on_gpu
    ):
        with torch.no_grad():
            confidence.append(network(batch.to(setting.device)).softmax(1).amax(1).cpu())
    return torch.cat(confidence)


def _own(model: ImageClassifier, dtype: torch.dtype, setting: Setting) -> Tensor:
    images, crop = read_class_folders(synthetic.corruption_cell(setting)), AsPublished(model.preprocessing.image_size)
    cell = ImageCell(name="cell", images=lambda: images, crop=crop, keep_confidence=True)
    context = EvalContext(Ranks(setting.device), workers=setting.trainer.workers, dtype=dtype)
    return torch.tensor(cell.score(model, context, "cell").confidence)


def scoring(setting: Setting) -> Iterator[Comparison]:
    torch.manual_seed(0)
    shape, classes = setting.size.images[0], synthetic.CLASSES
    network, view = VisionTransformer(shape, len(classes), {"name": "rpc"}), Preprocessing(shape.image_size)
    model = ImageClassifier(network, classes, view).to(setting.device).eval()
    loops = {
        PLAIN_LOOP: partial(_plain, network, view, setting),
        EVAL: partial(_own, model, torch.float32, setting),
    }
    if setting.dtype != torch.float32:
        loops[f"{setting.trainer.devices.precision} {EVAL}"] = partial(_own, model, setting.dtype, setting)
    expected = loops[PLAIN_LOOP]()

    def implementation(name: str, loop: Callable[[], Tensor]) -> Implementation:
        def clock() -> float:
            start = time.perf_counter()
            loop()
            return time.perf_counter() - start

        # An untrained model's confidence is near chance for every image; what it has above that tells.
        above_chance = [[found - 1 / len(classes)] for found in (loop(), expected)]
        return Implementation(clock, error=agreed(name, above_chance[0], above_chance[1], 0.15))

    rows = compare(
        {name: partial(implementation, name, loop) for name, loop in loops.items()}, setting, whole_loops=True
    )
    yield Comparison("eval", f"Scoring {len(expected):,} files of ImageNet-C's kind with RPC", len(expected), rows)
