import pytest
import timm
import torch
from safetensors.torch import load_file

from robust_attention.models import VisionTransformer
from robust_attention.models.vit import ViTConfig
from robust_attention.version import read_shipped_config
from tests.commands import CHECKOUT


@pytest.mark.parametrize("size", ["tiny", "small", "base"])
def test_each_size_has_timms_parameters(size):
    options = read_shipped_config("model/deit_tiny.yaml") | read_shipped_config(f"model/deit_{size}.yaml")
    options.pop("defaults", None)
    with torch.device("meta"):
        ours = VisionTransformer(ViTConfig(**options), 1000, {"name": "softmax"})
    theirs = timm.create_model(f"deit_{size}_patch16_224", device="meta")
    assert {k: v.shape for k, v in ours.state_dict().items()} == {k: v.shape for k, v in theirs.state_dict().items()}
    assert ours.shape.heads == theirs.blocks[0].attn.num_heads


@pytest.mark.parametrize("training", [False, True])
def test_with_softmax_it_equals_timms_model(training):
    theirs = timm.create_model("deit_tiny_patch16_224", drop_path_rate=0.1).train(training)
    ours = VisionTransformer(ViTConfig(), 1000, {"name": "softmax"}).train(training)
    ours.load_state_dict(theirs.state_dict())
    images, logits = torch.randn(4, 3, 224, 224), []
    for model in (ours, theirs):
        torch.manual_seed(0)
        with torch.no_grad():
            logits.append(model(images))
    torch.testing.assert_close(*logits)


def test_it_gives_the_authors_logits():
    golden = load_file(CHECKOUT / "tests/golden/rpc_symvit.safetensors")
    model = VisionTransformer(ViTConfig(image_size=32, patch_size=8, width=48, depth=2, heads=3), 10, {"name": "rpc"})
    model.load_state_dict({name[6:]: tensor for name, tensor in golden.items() if name.startswith("model.")})
    torch.testing.assert_close(model.eval()(golden["input"]), golden["logits"])


@pytest.mark.parametrize(("init", "key_std"), [("timm", 0.28), ("torch", 0.58)])
def test_the_initialisation_sets_the_scale_of_the_keys(init, key_std):
    torch.manual_seed(0)
    layer = VisionTransformer(ViTConfig(depth=1, init=init), 10, {"name": "rpc"}).blocks[0].attn
    assert layer.qkv(torch.randn(500, 192)).std().item() == pytest.approx(key_std, abs=0.01)
