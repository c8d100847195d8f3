"""Reads a model of the Hugging Face Hub, or a folder in its format. No code of the model's authors is run."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from robust_attention.attention import Variant
from robust_attention.errors import UserError, first_line, some_of
from robust_attention.models.hf.attention import NAME, swap_hf_attention
from robust_attention.runs.weight_source import WeightSource, adapter_error

# Through these, a config could name a kernel on the Hub, which transformers would fetch and run.
_NOT_FROM_A_CONFIG = re.compile(r"_?(attn|experts)_implementation.*|auto_map|_name_or_path|_commit_hash")


def library() -> Any:
    try:
        import transformers
    except ImportError:
        raise UserError(
            "A Hugging Face model needs transformers; pip install 'robust-attention[transformers]'."
        ) from None
    return transformers


@contextmanager
def reading(source: WeightSource, what: str) -> Iterator[Any]:
    """Gives the library, and puts its errors into one line. It would also report on each tensor, which we check."""
    logs = library().logging
    level, has_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield library()
    except UserError:
        raise
    except Exception as error:  # The Hub client's errors share no base class.
        advice = (
            "check its name and the network. To work offline, run `hf download <name> --local-dir <folder>` "
            "on a machine with a network, and give hf/<folder>"
        )
        if source.folder is not None:
            advice = f"save or download the {what} into that folder"
        raise UserError(f"The {what} of {source} cannot be loaded ({first_line(error)}); {advice}.") from error
    finally:
        logs.set_verbosity(level)
        if has_bars:
            logs.enable_progress_bar()


def read_config(source: WeightSource) -> dict[str, Any]:
    """The content of its `config.json`, which unlike a config object is the same in every version of transformers."""
    with reading(source, "config") as transformers:
        if transformers.utils.find_adapter_config_file(source.location):
            raise adapter_error(source)
        file = transformers.utils.cached_file(source.location, "config.json")
        return _without_code(json.loads(Path(file).read_bytes()))


def _without_code(content: Any) -> Any:
    if not isinstance(content, dict):
        return content
    return {key: _without_code(value) for key, value in content.items() if not _NOT_FROM_A_CONFIG.fullmatch(key)}


def build_config(content: Mapping[str, Any]) -> Any:
    transformers, kind = library(), content.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"transformers has no model of the type {kind!r}, and a model's own code is never run; "
            "upgrade transformers, or choose another model."
        )
    if "quantization_config" in content:
        raise UserError("This model is quantised; choose its unquantised weights.")
    return transformers.CONFIG_MAPPING[kind].from_dict(_without_code(dict(content)))


def saved_attention(content: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the variant that a model was saved with, if any. JSON has no infinity."""
    return {key: float(value) if value == "inf" else value for key, value in content.get(NAME, {}).items()}


def load_network(
    source: WeightSource, kind: Any, content: Mapping[str, Any], **options: Any
) -> tuple[Any, list[str], list[str]]:
    """The model in eval mode, with the variant that it was saved with; the tensors that it lacks; those left unused.

    Args:
        kind: a class of transformers, such as `AutoModelForCausalLM`.
        content: its config.
    """
    config = build_config({key: value for key, value in content.items() if key != NAME})
    with reading(source, "weights"), torch.random.fork_rng(devices=[]):
        network, found = kind.from_pretrained(
            source.location, config=config, output_loading_info=True, trust_remote_code=False, **options
        )
        if attention := saved_attention(content):
            swap_hf_attention(network, attention)
            _load_variants(network, source)
    return network.eval(), sorted(found["missing_keys"]), sorted(found["unexpected_keys"])


def _load_variants(network: Any, source: WeightSource) -> None:
    """By the layer's number, since transformers may save a layer under an older name."""
    variants = {one.site.layer: one for one in network.modules() if isinstance(one, Variant) and one.state_dict()}
    if not variants:
        return
    from huggingface_hub import snapshot_download

    states: dict[int, dict[str, torch.Tensor]] = {layer: {} for layer in variants}
    folder = source.folder or Path(snapshot_download(source.location, allow_patterns="*.safetensors"))
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118  (it is no dict)
                if found := re.fullmatch(r".*?\.(\d+)\..*?\.variant\.(.*)", name):
                    states[int(found[1])][found[2]] = tensors.get_tensor(name)
    for layer, variant in variants.items():
        variant.load_state_dict(states[layer])


def from_pretrained(name: str, **options: Any) -> Any:
    """A model of `transformers` in eval mode, with the variant that it had when `save_pretrained` saved it.

    Args:
        name: a folder, or a name on the Hub.
        options: for transformers' own `from_pretrained`, such as `dtype`.
    """
    source = WeightSource.parse(name)
    if source.library != "hf":
        source = WeightSource(f"hf/{name}", "hf")
    content = read_config(source)
    kind = getattr(library(), next(iter(content.get("architectures") or ()), ""), None) or library().AutoModel
    network, missing, _ = load_network(source, kind, content, **options)
    if missing:
        raise UserError(f"{name} has no weights for {some_of(missing)}; save the whole model.")
    return network
