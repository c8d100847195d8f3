"""CPU time on one thread: of what a GPU waits for (loading, corrupting, scoring a sweep), and of RPC on a CPU."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from timm.data import create_transform
from timm.data.loader import fast_collate
from torch import Tensor
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

from robust_attention.data.images.augmentation import Augmentation
from robust_attention.data.images.cropping import evaluation_crop
from robust_attention.data.images.pipelines import Pipeline
from robust_attention.data.images.splits import ImageData
from robust_attention.diagnostics import operators, steps, synthetic
from robust_attention.diagnostics.setting import Setting
from robust_attention.diagnostics.timing import Benchmark, CannotRun, Implementation, compare
from robust_attention.distributed.collectives import Ranks
from robust_attention.jobs.suites import build_suites
from robust_attention.models import ImageClassifier, Preprocessing, VisionTransformer
from robust_attention.models.vit import ViTConfig
from robust_attention.ops import cpu, rpc_attention
from robust_attention.robustness.corruptions.generators import Corrupt, CorruptBatch, runs_in_torch
from robust_attention.robustness.evaluation import Evaluation
from robust_attention.robustness.evaluator import Evaluator
from robust_attention.robustness.loaded_checkpoint import LoadedCheckpoint
from robust_attention.robustness.suites import trials_of
from robust_attention.robustness.suites.grid import EXTRA, SEVERITIES, STANDARD
from robust_attention.robustness.trials import EvalContext
from robust_attention.runs.folder import RunFolder
from robust_attention.runs.records import ResultStore
from robust_attention.tasks import ImageClassification

log = logging.getLogger(__name__)

TIMM, DALI, FAST, FAST_PREPARED = (
    "timm's uint8 pipeline",
    "DALI's CPU operators",
    "pipeline=fast",
    "prepared, pipeline=fast",
)
LIBRARY, TORCH = "generator=library", "generator=torch"
ONE, SIX = "one model", "six models"
AUTO = "backend=auto"

_RECIPE = Augmentation()
_RPC_SHAPES = (
    operators.OperatorShape(64, 3, 65, 32),
    operators.OperatorShape(32, 3, 197, 64),
    operators.OperatorShape(1, 3, 1025, 64),
)
# The small study's model, and the same at ImageNet's size.
_SMALL_MODELS = [
    ViTConfig(image_size=size, patch_size=patch, width=48, depth=2, mlp_ratio=2.0)
    for size, patch in ((64, 8), (224, 16))
]


def _timed(work: Callable[[], object]) -> Implementation:
    """Its clock counts every thread of this process, so a library gains nothing by using several."""

    def clock() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    work()
    return Implementation(clock)


def _timm_loader(root: Path, size: int, images: int) -> Implementation:
    transform = create_transform(
        size, True, auto_augment=_RECIPE.rand_augment, interpolation="bicubic", use_prefetcher=True
    )
    files = ImageFolder(root / "train", transform)
    return _timed(lambda: fast_collate([files[at] for at in range(images) for _ in range(_RECIPE.repeats)]))


def _own_loader(name: str, root: Path, size: int, images: int, repeats: int = _RECIPE.repeats) -> Implementation:
    files, _ = ImageData(root=str(root)).for_training()
    pipeline, seeds = Pipeline(name, files, _RECIPE, size, Preprocessing.mean), count()
    rows = [at for at in range(images) for _ in range(repeats)]

    def load() -> None:
        batches = (pipeline.__getitems__([(at, next(seeds)) for at in rows]) for _ in range(_RECIPE.repeats // repeats))
        pipeline.collate([sample for batch in batches for sample in batch])

    return _timed(load)


def _dali_loader(root: Path, size: int, images: int) -> Implementation:
    """It decodes only the crop. It applies one operation, where timm applies each of two with a chance of a half."""
    try:
        from nvidia.dali import fn, pipeline_def, types
        from nvidia.dali.auto_aug.rand_augment import rand_augment
    except ImportError:
        raise CannotRun("pip install nvidia-dali-cuda130 for it") from None
    files = [path for path, _ in ImageFolder(root / "train").samples[:images]]

    def graph() -> Any:
        content, labels = fn.readers.file(files=files)
        crop = fn.decoders.image_random_crop(content, random_area=[0.08, 1.0], output_type=types.RGB)
        resized = fn.resize(crop, size=[size, size], interp_type=types.INTERP_CUBIC, antialias=True)
        return rand_augment(fn.flip(resized, horizontal=fn.random.coin_flip()), n=1, m=27, shape=[size, size]), labels

    synchronous = {"exec_async": False, "exec_pipelined": False, "prefetch_queue_depth": 1}
    pipeline = pipeline_def(enable_conditionals=True)(graph)(
        batch_size=images * _RECIPE.repeats, num_threads=1, device_id=None, **synchronous
    )
    return _timed(lambda: pipeline.run()[0].as_array())


def _loading(setting: Setting) -> Benchmark:
    files, prepared = synthetic.photographs(setting), synthetic.prepared(setting)
    size, images = setting.size.images[0].image_size, 2 if setting.is_smoke else 96
    loaders = {
        TIMM: partial(_timm_loader, files),
        DALI: partial(_dali_loader, files),
        FAST: partial(_own_loader, "fast", files),
        f"no repeats, {FAST}": partial(_own_loader, "fast", files, repeats=1),
        FAST_PREPARED: partial(_own_loader, "fast", prepared),
        "the workers' part of pipeline=hybrid": partial(_own_loader, "hybrid", files),
    }
    rows = compare({name: partial(loader, size, images) for name, loader in loaders.items()}, setting)
    return Benchmark("cpu/loading", "DeiT's augmentation, from files to a uint8 batch", images * _RECIPE.repeats, rows)


def _corrupt(batches: Sequence[Tensor], severities: Sequence[int], in_torch: bool) -> None:
    for batch in batches:
        for name in STANDARD + EXTRA:
            for severity in severities:
                if in_torch and runs_in_torch(name, severity):
                    CorruptBatch(name, severity, 0)(batch, list(range(len(batch))))
                else:
                    torch.stack([Corrupt(name, severity, 0)(image, at) for at, image in enumerate(batch)])


def _generators(setting: Setting) -> Iterator[Benchmark]:
    smoke, view = setting.is_smoke, Preprocessing(setting.size.images[0].image_size)
    crop = evaluation_crop(view.image_size, view.crop_fraction, view.interpolation, view.crop_mode)
    crops = [crop(Image.open(file).convert("RGB")) for file in synthetic.originals(setting)[: 1 if smoke else 8]]
    scenes = [pil_to_tensor(image)[None] for image in synthetic.scenes(setting, 1 if smoke else 3)]
    severities = SEVERITIES[:1] if smoke else SEVERITIES
    for key, title, batches in (("crops", f"{view.image_size} px", [torch.stack(crops)]), ("scenes", "scenes", scenes)):
        works = {name: partial(_corrupt, batches, severities, name == TORCH) for name in (LIBRARY, TORCH)}
        rows = compare({name: partial(_timed, work) for name, work in works.items()}, setting, whole_loops=True)
        cells = len(STANDARD + EXTRA) * len(severities)
        yield Benchmark(f"cpu/corruptions/{key}", f"{cells} corruptions of {title}", sum(map(len, batches)), rows)


def _score(shape: ViTConfig, models: int, root: Path, options: dict[str, Any], setting: Setting) -> None:
    """As `eval` scores a sweep, from planning to the records."""
    evaluator, evaluations = Evaluator(EvalContext(Ranks(torch.device("cpu")))), []
    suites = build_suites("corruptions", "imagenet", {"corruptions": options})
    with tempfile.TemporaryDirectory(dir=setting.scratch) as folder:
        for number in range(models):
            network = VisionTransformer(shape, len(synthetic.CLASSES), {"name": "softmax"})
            model = ImageClassifier(network, synthetic.CLASSES, Preprocessing(shape.image_size)).eval()
            store = ResultStore(RunFolder(Path(folder, str(number))))
            trials = trials_of(suites, ImageClassification.subject(model, {}, {"root": str(root)}))
            evaluations.append(Evaluation(LoadedCheckpoint.of_module(model, "imagenet"), store, trials))
            evaluator.add(evaluations[-1])
        for evaluation in evaluations:
            evaluator.finish(evaluation)


def _sweeps(setting: Setting) -> Iterator[Benchmark]:
    smoke = setting.is_smoke
    for shape in [setting.size.images[0]] if smoke else _SMALL_MODELS:
        images = 2 if smoke else 2048 // shape.image_size
        root, options = synthetic.validation_set(setting, images), {"corruptions": "contrast"} if smoke else {}
        works = {name: partial(_score, shape, models, root, options, setting) for name, models in ((ONE, 1), (SIX, 6))}
        with _without_news():
            rows = compare({name: partial(_timed, work) for name, work in works.items()}, setting, whole_loops=True)
        title = f"suite=corruptions, for ViTs of width {shape.width} and depth {shape.depth} at {shape.image_size} px"
        yield Benchmark(f"cpu/sweep/{shape.image_size}", title, images, rows)


@contextmanager
def _without_news() -> Iterator[None]:
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _rpc(setting: Setting) -> Iterator[Benchmark]:
    known = operators.rpc_implementations(causal=False)
    names = operators.PUBLISHED, operators.COMPILED_LOOP, operators.REFERENCE
    chosen = {name: known[name] for name in names} | {AUTO: rpc_attention}
    for dtype, key in ((torch.float32, "cpu/rpc"), (torch.bfloat16, "cpu/rpc-bfloat16")):
        for shape in [operators.task_shape("images", setting)] if setting.is_smoke else _RPC_SHAPES:
            if dtype == torch.float32 or cpu.HAS_BFLOAT16:
                inputs = operators.OperatorInputs(shape, chosen[operators.REFERENCE], setting, dtype)
                yield inputs.benchmark(f"{key}/{shape.tokens}", f"RPC in {str(dtype).removeprefix('torch.')}", chosen)


def _steps(setting: Setting) -> Benchmark:
    implementations = {}
    for precision in ("32-true", "bf16-mixed") if cpu.HAS_BFLOAT16 else ("32-true",):
        own = setting.on_a_cpu(precision)
        implementations[f"{steps.TIMM}, {precision}"] = partial(steps.baseline_implementation, steps.TIMM, own)
        implementations[f"rpc, {precision}"] = partial(
            steps.own_implementation, "images", "rpc", own, own.trainer.compilation
        )
    count = setting.size.images[1]
    return Benchmark("cpu/step", f"The ViT's step at batch {count}", count, compare(implementations, setting))


@contextmanager
def on_one_thread(setting: Setting) -> Iterator[Setting]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield setting.in_cpu_time()
    finally:
        torch.set_num_threads(threads)


def cpu_time(setting: Setting) -> Iterator[Benchmark]:
    with on_one_thread(setting) as setting:
        yield _loading(setting)
        yield from _generators(setting)
        yield from _sweeps(setting)


def attention_on_a_cpu(setting: Setting) -> Iterator[Benchmark]:
    if not cpu.HAS_BFLOAT16:
        log.info("This CPU has neither avx512_bf16 nor amx_bf16, so only float32 is timed.")
    with on_one_thread(setting) as setting:
        yield from _rpc(setting)
        yield _steps(setting)
