"""The models that can be analysed, each with an untrained twin and its own preprocessing."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import create_transform, resolve_model_data_config
from torch import nn

from robust_attention.analysis.recording import SUPPORTED, Layer, recording
from robust_attention.errors import UserError, first_line, some_of
from robust_attention.models import Model, load_model
from robust_attention.models.checkpoints import with_backends
from robust_attention.models.pretrained import TIMM_PREFIX, download_timm_network, names_timm_model, timm_folder
from robust_attention.robustness.subject import model_crop

HF_PREFIX = "hf/"


@dataclass(frozen=True)
class AnalyzedModel:
    network: nn.Module
    build: Callable[[], nn.Module]  # the same architecture, as initialised
    encode: Callable[[Any], Any]  # from a Pillow image or a text to the network's input
    tokens: int | None = None  # of a passage, if it reads text
    run: Callable[[Any, Any], object] = lambda network, inputs: network(inputs)
    model: Model | None = None  # if it is one of ours

    def layers(self, network: nn.Module, inputs: Any) -> list[Layer]:
        with torch.no_grad(), recording(network) as layers:
            self.run(network, inputs)
        if not layers or any(layer.tokens is None for layer in layers):
            raise UserError(f"This model has no blocks of softmax self-attention that can be seen; {SUPPORTED}.")
        return layers

    def untrained(self, seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return self.build().eval()


def load_analyzed_model(checkpoint: str, weights: str = "raw", tokens: int | None = None) -> AnalyzedModel:
    """`tokens` is the length of a passage of text."""
    published = names_timm_model(checkpoint) or names_hf_model(checkpoint)
    if published and weights != "raw":
        raise UserError(f"{checkpoint} has one set of weights; leave weights out.")
    if not published:
        analyzed = _ours(load_model(checkpoint, weights=weights), tokens)
    else:
        analyzed = _from_hf(checkpoint, tokens) if names_hf_model(checkpoint) else _from_timm(checkpoint)
    if tokens is not None and analyzed.tokens is None:
        raise UserError(f"{checkpoint} reads images, which fix its tokens; leave tokens out.")
    return analyzed


def names_hf_model(checkpoint: str) -> bool:
    return checkpoint.startswith(HF_PREFIX) and not Path(checkpoint).exists()


def _passage_length(wanted: int | None, most: int, usual: int) -> int:
    if wanted is not None and wanted > most:
        raise UserError(f"tokens is {wanted}, and the model reads at most {most}; lower it.")
    return wanted or min(most, usual)


def _ours(model: Any, tokens: int | None) -> AnalyzedModel:
    network = model.network
    attention = network.plan.settings()
    for options in with_backends(attention):
        options["backend"] = "auto"

    def build() -> nn.Module:
        return type(network)(network.shape, network.outputs, attention)

    if model.reads == "text":
        length = _passage_length(tokens, network.shape.context, network.shape.context)
        return AnalyzedModel(
            network, build, lambda text: model.encode(text)[None, :length], length, type(network).features, model
        )
    if model.reads != "images":
        raise UserError(f"This model reads neither images nor text; {SUPPORTED}.")
    crop = model_crop(model)
    return AnalyzedModel(network, build, lambda image: model.normalise(crop(image)[None] / 255), model=model)


def _from_timm(checkpoint: str) -> AnalyzedModel:
    network = download_timm_network(checkpoint).eval()
    transform = create_transform(**resolve_model_data_config(network))
    name = checkpoint.removeprefix(TIMM_PREFIX)
    return AnalyzedModel(
        network,
        lambda: timm.create_model(f"local-dir:{folder}" if (folder := timm_folder(checkpoint)) else name),
        lambda image: transform(image)[None],
    )


def _from_hf(checkpoint: str, tokens: int | None) -> AnalyzedModel:
    try:
        import transformers
    except ImportError:
        raise UserError(f"{checkpoint} needs transformers; pip install 'robust-attention[transformers]'.") from None
    library: Any = transformers
    library.logging.set_verbosity_error()  # It would list the task's head, which is not needed, as unused.
    library.logging.disable_progress_bar()
    name, options = checkpoint.removeprefix(HF_PREFIX), {"attn_implementation": "sdpa", "dtype": torch.float32}
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.is_encoder_decoder or not hasattr(config, "num_attention_heads"):
            raise UserError(f"{checkpoint} is no single transformer encoder; {SUPPORTED}.")
        network, loading = library.AutoModel.from_pretrained(
            name, config=config, output_loading_info=True, trust_remote_code=False, **options
        )
        kinds = {"input_ids": library.AutoTokenizer, "pixel_values": library.AutoImageProcessor}
        if network.main_input_name not in kinds:
            raise UserError(f"{checkpoint} reads neither images nor text; {SUPPORTED}.")
        prepare = kinds[network.main_input_name].from_pretrained(name, trust_remote_code=False)
    except UserError:
        raise
    except Exception as error:  # The Hub client's errors share no base class.
        if "scaled_dot_product_attention" in str(error):
            raise UserError(
                f"{checkpoint} has attention of its own kind, which cannot be seen; {SUPPORTED}."
            ) from error
        raise UserError(
            f"{checkpoint} cannot be loaded ({first_line(error)}); check its name and the network, and {SUPPORTED}."
        ) from error
    if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
        raise UserError(f"{checkpoint} has no weights for {some_of(missing)}; {SUPPORTED}.")

    length, cut = None, {}
    if network.main_input_name == "input_ids":
        most = min(prepare.model_max_length, getattr(config, "max_position_embeddings", prepare.model_max_length))
        length = _passage_length(tokens, most, 128)
        cut = {"truncation": True, "max_length": length}
    return AnalyzedModel(
        network.eval(),
        lambda: library.AutoModel.from_config(config, **options),
        lambda sample: prepare(sample, return_tensors="pt", **cut),
        length,
        lambda module, inputs: module(**inputs),
    )
