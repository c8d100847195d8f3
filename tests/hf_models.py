"""Tiny models of `transformers` with random weights, and sentences that they can learn."""

import random
from pathlib import Path

import torch
import transformers

GOOD, BAD, FILLER = ("good", "fine", "great"), ("bad", "dull", "poor"), ("film", "plot", "cast", "the", "was")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *FILLER, "aaa", *(f"w{n}" for n in range(40))]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 32}
_TEXT = {"vocab_size": len(WORDS), "max_position_embeddings": 40, "pad_token_id": 0}
_DECODER = {"bos_token_id": None, "eos_token_id": None}
KINDS = {
    "vit": _SIZES | {"image_size": 16, "patch_size": 4},
    "dinov2": {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "image_size": 16, "patch_size": 4},
    "bert": _SIZES | _TEXT,
    "roberta": _SIZES | _TEXT,
    "distilbert": _TEXT | {"dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 32},
    "gpt2": _TEXT | _DECODER | {"n_embd": 32, "n_layer": 3, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "llama": _SIZES | _TEXT | _DECODER | {"num_key_value_heads": 2},
}


def tiny(kind, head="AutoModel", scale=0.2, **options):
    """With weights large enough that attention matters."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **KINDS[kind] | {"initializer_range": scale} | options)
    return getattr(transformers, head).from_config(config).eval()


def saved(folder, kind, head="AutoModel", **options):
    """Returns what `checkpoint=` takes."""
    tiny(kind, head, **options).save_pretrained(folder)
    if "patch_size" in KINDS[kind]:
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)
    else:
        tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)})
        tokenizer.save_pretrained(folder)
    return f"hf/{folder}"


def reviews(count, seed=0):
    """Pairs of a sentence and its label. One word decides it."""
    draws = random.Random(seed)
    for number in range(count):
        words = [*draws.choices(FILLER, k=draws.randint(1, 6)), draws.choice(GOOD if number % 2 else BAD)]
        yield " ".join(draws.sample(words, len(words))), number % 2


def glue_folder(folder, train=64, dev=24):
    Path(folder).mkdir(parents=True)
    for name, count in (("train", train), ("dev", dev)):
        lines = (f"{sentence}\t{label}\n" for sentence, label in reviews(count, seed=count))
        Path(folder, f"{name}.tsv").write_text("sentence\tlabel\n" + "".join(lines))
    return folder
