"""The models that can be analysed, each with an untrained twin and its own preprocessing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm.data import create_transform, resolve_model_data_config
from torch import nn

from robust_attention.analysis.recording import SUPPORTED, Layer, recording
from robust_attention.errors import UserError, some_of
from robust_attention.models import Model, load_model
from robust_attention.models.hf import loading
from robust_attention.models.loading import with_backends
from robust_attention.models.timm.pretrained import download_timm_network
from robust_attention.robustness.subject import model_crop
from robust_attention.runs.weight_source import WeightSource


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
    source = WeightSource.parse(checkpoint)
    if not source.is_published:
        analyzed = _ours(load_model(checkpoint, weights=weights), tokens)
    elif weights != "raw":
        raise UserError(f"{checkpoint} has one set of weights; leave weights out.")
    else:
        analyzed = _from_hf(source, tokens) if source.library == "hf" else _from_timm(source)
    if tokens is not None and analyzed.tokens is None:
        raise UserError(f"{checkpoint} reads images, which fix its tokens; leave tokens out.")
    return analyzed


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
        raise UserError("Of our runs, analyze takes image models and language models; give one of those.")
    crop = model_crop(model)
    return AnalyzedModel(network, build, lambda image: model.normalise(crop(image)[None] / 255), model=model)


def _from_timm(checkpoint: WeightSource) -> AnalyzedModel:
    network = download_timm_network(checkpoint).eval()
    transform = create_transform(**resolve_model_data_config(network))
    name = checkpoint.location if checkpoint.folder is None else f"local-dir:{checkpoint.folder}"
    return AnalyzedModel(
        network,
        lambda: timm.create_model(name),
        lambda image: transform(image)[None],
    )


def _from_hf(checkpoint: WeightSource, tokens: int | None) -> AnalyzedModel:
    content, options = loading.read_config(checkpoint), {"attn_implementation": "sdpa", "dtype": torch.float32}
    config, library = loading.build_config(content), loading.library()
    if config.is_encoder_decoder or not hasattr(config, "num_attention_heads"):
        raise UserError(f"{checkpoint} is no single transformer encoder; {SUPPORTED}.")
    if loading.saved_attention(content):
        raise UserError(f"{checkpoint} was saved with a variant; {SUPPORTED}.")
    try:
        network, lacking, _ = loading.load_network(checkpoint, library.AutoModel, content, **options)
    except UserError as error:
        if "scaled_dot_product_attention" in str(error.__cause__):
            raise UserError(
                f"{checkpoint} has attention of its own kind, which cannot be seen; {SUPPORTED}."
            ) from error
        raise
    if missing := [key for key in lacking if "pooler" not in key]:
        raise UserError(f"{checkpoint} has no weights for {some_of(missing)}; {SUPPORTED}.")
    kinds = {"input_ids": library.AutoTokenizer, "pixel_values": library.AutoImageProcessor}
    if network.main_input_name not in kinds:
        raise UserError(f"{checkpoint} reads neither images nor text; {SUPPORTED}.")
    with loading.reading(checkpoint, "tokenizer or image processor"):
        prepare = kinds[network.main_input_name].from_pretrained(checkpoint.location, trust_remote_code=False)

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
