"""mmsegmentation as the reference for the reader, the decoder, the sliding window and the metrics."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import robust_attention.openmmlab.backbone  # noqa: F401
from robust_attention.seeding import seed_all

# isort: split
from mmengine import ConfigDict
from mmseg.datasets import ADE20KDataset
from mmseg.evaluation import IoUMetric
from mmseg.registry import MODELS
from mmseg.utils import register_all_modules

from robust_attention.data.segmentation.ade20k import SegmentationData
from robust_attention.data.segmentation.transforms import AugmentedCrops, SegmentationAugmentation, WholeImages
from robust_attention.models.segmenter import SegmentationModel, Segmenter, SegmenterConfig, WindowPreprocessing, slide
from robust_attention.robustness.cells.confusion import ClassCounts, confusion_matrix
from tests.layouts import scene_folders

ENCODER = {"image_size": 32, "patch_size": 8, "width": 16, "depth": 2, "heads": 2}
LOAD = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations"}]
RENAMED = {
    "input_proj": "dec_proj",
    "class_tokens": "cls_emb",
    "class_proj": "classes_proj",
    "blocks": "layers",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv.": "attn.attn.in_proj_",
    "attn.proj": "attn.attn.out_proj",
    "mlp.fc1": "ffn.layers.0.0",
    "mlp.fc2": "ffn.layers.1",
}


@pytest.fixture(autouse=True, scope="module")
def _registered():
    register_all_modules()


def their_dataset(root, split, pipeline):
    folders = {"img_path": f"images/{split}", "seg_map_path": f"annotations/{split}"}
    return ADE20KDataset(data_root=str(root), data_prefix=folders, pipeline=pipeline)


def twins(stride=32):
    """Our model and theirs, with the same random weights. Theirs has our encoder as its backbone."""
    torch.manual_seed(0)
    ours = Segmenter(SegmenterConfig(**ENCODER), 150, {"name": "softmax"}).eval()
    for weight in ours.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    head = {"in_channels": 16, "channels": 16, "embed_dims": 16, "num_layers": 2, "num_heads": 2, "num_classes": 150}
    view = WindowPreprocessing(32)
    levels = {"mean": [255 * x for x in view.mean], "std": [255 * x for x in view.std]}
    theirs = MODELS.build(
        {
            "type": "EncoderDecoder",
            "data_preprocessor": {"type": "SegDataPreProcessor", "bgr_to_rgb": True, **levels},
            "backbone": {"type": "RobustAttentionViT", "attention": {"name": "softmax"}, **ENCODER},
            "decode_head": {"type": "SegmenterMaskTransformerHead", "dropout_ratio": 0.0, **head},
            "test_cfg": ConfigDict(mode="slide", crop_size=(32, 32), stride=(stride, stride)),
        }
    )
    state = {}
    for name, tensor in ours.decoder.state_dict().items():
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        state["decoder_" * name.startswith("norm.") + name] = tensor
    theirs.decode_head.load_state_dict(state)
    theirs.backbone.network.load_state_dict(ours.encoder.state_dict())
    return SegmentationModel(ours, list(map(str, range(150))), view).eval(), theirs.eval()


def test_the_decoder_equals_theirs():
    (ours, theirs), features = twins(), torch.randn(2, 16, 4, 4)
    torch.testing.assert_close(ours.network.decoder(features)[0], theirs.decode_head([features]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("size", "stride"), [((32, 32), 32), ((32, 75), 32), ((50, 64), 20), ((33, 97), 7)])
def test_the_sliding_window_equals_theirs(size, stride):
    (ours, theirs), images = twins(stride), torch.randn(2, 3, *size)
    expected = theirs.slide_inference(images, [{}, {}])
    torch.testing.assert_close(slide(ours.network, images, 32, stride), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_from_files_to_logits_as_theirs_does(tmp_path):
    ours, theirs = twins()
    resize = {"type": "Resize", "scale": (128, 32), "keep_ratio": True}
    samples = their_dataset(scene_folders(tmp_path), "validation", [LOAD[0], resize, {"type": "PackSegInputs"}])
    pixels = WholeImages(SegmentationData(root=str(tmp_path)).validation())[3][0][None] / 255
    (result,) = theirs.test_step({key: [value] for key, value in samples[3].items()})
    # They round to bytes after resizing.
    assert (ours(pixels)[0] - result.seg_logits.data).abs().max() < 0.05
    assert (ours(pixels.flip(1))[0] - result.seg_logits.data).abs().max() > 1


def test_training_crops_equal_theirs_at_the_same_seed(tmp_path):
    steps = [
        {"type": "RandomResize", "scale": (128, 32), "ratio_range": (0.5, 2.0), "keep_ratio": True},
        {"type": "RandomCrop", "crop_size": 32, "cat_max_ratio": 0.75},
        {"type": "RandomFlip", "prob": 0.5},
        {"type": "PhotoMetricDistortion"},
    ]
    theirs = their_dataset(scene_folders(tmp_path), "training", LOAD + steps)
    ours = AugmentedCrops(
        SegmentationData(root=str(tmp_path)).train(), SegmentationAugmentation(), 32, 128, [0.5] * 3, [2] * 3
    )
    heights = set()
    for seed in range(12):
        image, targets = ours[1, seed]
        seed_all(seed)
        expected = theirs[1]
        height, width = expected["gt_seg_map"].shape
        levels = (255 * (2 * image[:, :height, :width] + 0.5)).round().permute(1, 2, 0)
        assert np.array_equal(levels, expected["img"][..., ::-1])
        assert np.array_equal(
            targets[:height, :width].where(targets[:height, :width] >= 0, 255), expected["gt_seg_map"]
        )
        assert not image[:, height:].any()
        assert (targets[height:] < 0).all()
        heights.add(height)
    assert len(heights) > 2


def test_the_metrics_equal_theirs_on_real_masks(sample_data):
    ours = WholeImages(SegmentationData(root=str(sample_data)).validation())
    theirs = their_dataset(sample_data / "ADEChallengeData2016", "validation", [*LOAD, {"type": "PackSegInputs"}])
    metric, matrix = IoUMetric(), 0
    metric.dataset_meta = theirs.metainfo
    for index, sample in enumerate(theirs):
        pixels, targets, *_ = ours[index]
        assert torch.equal(pixels, sample["inputs"].flip(0))
        # Right in places, and with classes that no mask has.
        predicted = targets.roll((25, 40), (0, 1)).where(pixels[0] > 40, index + 100).clamp_min(0)
        matrix += confusion_matrix(predicted, targets, 150)
        metric.process({}, [sample["data_samples"].to_dict() | {"pred_sem_seg": {"data": predicted}}])
    expected, found = metric.compute_metrics(metric.results), ClassCounts.of(matrix).metrics()
    assert len(metric.results) == 39
    assert 5 < found["miou"] < 80
    assert list(found.values()) == pytest.approx([expected[name] for name in ("mIoU", "mAcc", "aAcc")], abs=0.006)


@pytest.mark.slow
def test_their_runner_trains_our_backbone_from_a_config(tmp_path, trained_run):
    loader = {
        "batch_size": 2,
        "sampler": {"type": "InfiniteSampler"},
        "dataset": {
            "type": "ADE20KDataset",
            "data_root": str(scene_folders(tmp_path / "ade")),
            "data_prefix": {"img_path": "images/training", "seg_map_path": "annotations/training"},
            "pipeline": [*LOAD, {"type": "RandomCrop", "crop_size": 36}, {"type": "PackSegInputs"}],
        },
    }
    shape = {"image_size": 48, "patch_size": 8, "width": 32, "depth": 2, "heads": 1, "mlp_ratio": 2}
    model = {
        "type": "EncoderDecoder",
        "data_preprocessor": {"type": "SegDataPreProcessor", "size": (36, 36), "mean": [128] * 3, "std": [64] * 3},
        "backbone": {
            "type": "RobustAttentionViT",
            "attention": {"name": "rpc"},
            "init_from": str(trained_run),
            **shape,
        },
        "decode_head": {"type": "FCNHead", "in_channels": 32, "channels": 8, "num_classes": 150},
    }
    config = {
        "custom_imports": {"imports": ["robust_attention.openmmlab.backbone"]},
        "default_scope": "mmseg",
        "work_dir": "work",
        "model": model,
        "train_dataloader": loader,
        "train_cfg": {"by_epoch": False, "max_iters": 2},
        "default_hooks": {"logger": {"type": "LoggerHook", "interval": 1, "log_metric_by_epoch": False}},
        "log_processor": {"by_epoch": False},
        "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.01}},
    }
    (tmp_path / "config.py").write_text("".join(f"{key} = {value!r}\n" for key, value in config.items()))
    code = "import mmengine.runner as r; r.Runner.from_cfg(r.runner.Config.fromfile('config.py')).train()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "positions resized from 4×4 to 6×6" in done.stdout
    assert "decode.loss_ce" in done.stdout
