"""Published models on real data, against their published score and against plain loops."""

import math
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from torch.nn.functional import cross_entropy

from robust_attention import evaluate, load_model
from robust_attention.robustness.subject import model_crop
from tests.commands import records

pytestmark = pytest.mark.long


def test_distilbert_has_its_published_score(sample_data):
    scores = evaluate("hf/distilbert/distilbert-base-uncased-finetuned-sst-2-english", f"data.root={sample_data}/sst2")
    assert (scores.samples[0], round(scores.value[0] * 8.72)) == (872, 794)


def test_vit_base_equals_a_plain_loop(sample_data):
    name, files = "google/vit-base-patch16-224", sorted(sample_data.glob("imagenet_samples/*/*"))[::40]
    for file in files:
        Path("val", file.parent.name).mkdir(parents=True, exist_ok=True)
        Path("val", file.parent.name, file.name).symlink_to(file)
    images = [Image.open(file).convert("RGB") for file in files]
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    ours = load_model(f"hf/{name}")
    with torch.no_grad():
        logits = transformers.AutoModelForImageClassification.from_pretrained(name)(**inputs).logits
        torch.testing.assert_close(
            ours(torch.stack(list(map(model_crop(ours), images))) / 255), logits, atol=1e-3, rtol=0
        )
    right = [ours.classes[row.argmax()] == file.parent.name for row, file in zip(logits, files, strict=True)]
    evaluate(f"hf/{name}", "data.root=.", "data.workers=0", "run_dir=scores")
    assert records("scores")[0]["per_sample"]["clean"]["correct"] == "".join(str(int(one)) for one in right)
    assert sum(right) > len(right) / 2


def test_distilgpt2_equals_a_plain_loop(sample_data):
    name, text = "distilbert/distilgpt2", (sample_data / "wikitext-2/wiki.test.tokens").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :3001]
    model, spans = transformers.AutoModelForCausalLM.from_pretrained(name), ids[:-1].split(1024)
    with torch.no_grad():
        logits = torch.cat([model(span[None]).logits[0] for span in spans])
    scores = evaluate(f"hf/{name}", f"data.root={sample_data}/wikitext-2", "suites.clean.samples=3000")
    assert scores.value[0] == pytest.approx(math.exp(cross_entropy(logits, ids[1:])), rel=1e-4)
