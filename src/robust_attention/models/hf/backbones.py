"""Models of `transformers` as backbones, which `init_from=hf/…` fine-tunes and `checkpoint=hf/…` scores."""

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from robust_attention.attention import Site
from robust_attention.data.text.words import NOT_SCORED
from robust_attention.errors import UserError, first_line, some_of
from robust_attention.hashing import digest
from robust_attention.models.base import Backbone, LibraryModelConfig, Model, register_backbone
from robust_attention.models.blocks import Extras
from robust_attention.models.classifier import ImageClassifier
from robust_attention.models.hf import loading
from robust_attention.models.hf.attention import NAME, Call, sites_of, swap_hf_attention
from robust_attention.models.hf.images import image_classes, read_preprocessing
from robust_attention.models.hf.text_models import SubwordLanguageModel, TextClassifier
from robust_attention.models.hf.tokenizer import TokenBatch, Tokenizer
from robust_attention.options import Count, as_list
from robust_attention.runs.checkpoints import read_checkpoint
from robust_attention.runs.weight_source import WeightSource

_LONGEST_CONTEXT = 2048  # of a language model, unless a suite asks for more
_LOGITS_AT_ONCE = 2**26
# The parts that a model without a head may lack.
_HEAD = re.compile(r"(.*\.)?(\w*classifier|score|pooler)\..*")


@dataclass(frozen=True, kw_only=True)
class HFConfig(LibraryModelConfig):
    """`source` is read once. The other fields then hold what it said, so that a checkpoint needs no download."""

    source: str | None = None
    config: str | None = field(default=None, repr=False)  # the text of its config.json

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.config is None:
            for name, value in self._read_source().items():
                object.__setattr__(self, name, value)
        object.__setattr__(self, "source", None)

    def _read_source(self) -> dict[str, Any]:
        advice = "give init_from=hf/<name>; or beside a folder of runs, model.source=hf/<name>"
        if self.source is None:
            raise UserError(f"A Hugging Face model takes its architecture from a published one; {advice}.")
        source = WeightSource.parse(self.source)
        if source.library == "hf":
            content = loading.read_config(source)
            return {"config": json.dumps(content, sort_keys=True), **self._read_inputs(source, content)}
        try:
            shape = read_checkpoint(source.checkpoint_file())["model"]["shape"]
        except UserError as error:
            raise UserError(f"{str(error).partition(';')[0]}; {advice}.") from error
        if shape.keys() != asdict(self).keys():
            raise UserError(f"{self.source} is no Hugging Face model of this task's input; {advice}.")
        return shape

    def _read_inputs(self, source: WeightSource, content: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    @cached_property
    def content(self) -> dict[str, Any]:
        return json.loads(str(self.config))

    def settings(self) -> dict[str, Any]:
        return {"type": self.content["model_type"], "config": digest(self.content, 10)}

    @cached_property
    def sites(self) -> list[Site] | UserError:
        """Those of its layers, or why its attention cannot be changed."""
        config = loading.build_config(self.content)
        try:
            return sites_of(config, getattr(self, "image_size", None))
        except UserError as error:
            return error


@dataclass(frozen=True, kw_only=True)
class HFImageConfig(HFConfig):
    image_size: Count | None = None

    def _read_inputs(self, source: WeightSource, content: dict[str, Any]) -> dict[str, Any]:
        HFImageClassifier.require_kind(content, source)
        return {"image_size": read_preprocessing(source).image_size}

    def __post_init__(self) -> None:
        asked = self.image_size
        super().__post_init__()
        if asked is not None:
            object.__setattr__(self, "image_size", asked)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"image_size": self.image_size}

    def load_pretrained(self, source: WeightSource) -> ImageClassifier:
        network = HFImageClassifier.load(source)
        return ImageClassifier(network, image_classes(network.labels), read_preprocessing(source)).eval()


@dataclass(frozen=True, kw_only=True)
class HFTextConfig(HFConfig):
    tokenizer: Mapping[str, Any] | None = field(default=None, repr=False)

    def _read_inputs(self, source: WeightSource, content: dict[str, Any]) -> dict[str, Any]:
        config = loading.build_config(content)
        if hasattr(config, "num_channels"):
            raise UserError(f"{source} reads images; give it a task of images, such as task=imagenet.")
        return {"tokenizer": asdict(Tokenizer.read(source, config))}

    @cached_property
    def text_tokenizer(self) -> Tokenizer:
        return Tokenizer(**self.tokenizer or {})

    @property
    def longest_context(self) -> int:
        return self.text_tokenizer.longest

    @property
    def context(self) -> int:
        return min(self.longest_context, _LONGEST_CONTEXT)

    def load_pretrained(self, source: WeightSource) -> TextClassifier:
        network = HFTextClassifier.load(source)
        return TextClassifier(network, network.labels, network.shape.longest_context).eval()


class HFBackbone(Backbone):
    """Holds the model of transformers as `hf`.

    Args:
        host: a loaded model to hold as it is, in place of a new one with the variant swapped in.
    """

    auto_class: ClassVar[str]
    title: ClassVar[str]
    weights_prefix = "hf."

    def __init__(self, shape: Any, outputs: int, attention: Mapping[str, Any], host: nn.Module | None = None) -> None:
        super().__init__(shape, outputs, attention)
        self.hf: Any = self._create() if host is None else host
        self.lacking: list[str] = []  # the tensors that a loaded model's files do not have
        self.unused: list[str] = []  # those in its files that it does not have
        if host is None and shape.takes_variants:
            swap_hf_attention(self.hf, self.plan.settings(), getattr(shape, "image_size", None))

    def _create(self) -> Any:
        config = loading.build_config(self._content(self.shape))
        config.num_labels = self.outputs
        try:
            return getattr(loading.library(), self.auto_class).from_config(config, dtype=torch.float32)
        except (ValueError, TypeError) as error:
            raise UserError(f"This model is no {self.title} ({first_line(error)[:100]}); choose another.") from error

    @classmethod
    def _content(cls, shape: Any) -> dict[str, Any]:
        return {key: value for key, value in shape.content.items() if key != NAME}

    @classmethod
    def require_kind(cls, content: Mapping[str, Any], source: WeightSource) -> None:
        if type(loading.build_config(content)) not in getattr(loading.library(), cls.auto_class)._model_mapping:
            raise UserError(f"{source} is a {content['model_type']} model, which is no {cls.title}; choose another.")

    @classmethod
    def load(cls, source: WeightSource) -> "HFBackbone":
        """A head that the files lack is all zeros, and has no `labels`."""
        if source.library != "hf":
            raise UserError(f"{source} is no Hugging Face model; leave model=hf out, or give init_from=hf/<name>.")
        shape: Any = cls.config_class(source=source.text)  # type: ignore[call-arg]
        cls.require_kind(shape.content, source)
        kind, content = getattr(loading.library(), cls.auto_class), shape.content | cls._content(shape)
        host, missing, unused = loading.load_network(source, kind, content, dtype=torch.float32)
        if body := [name for name in missing if not _HEAD.fullmatch(name)]:
            raise UserError(f"{source} has no weights for {some_of(body)}; fetch it again, or choose another model.")
        state = host.state_dict()
        for name in missing:
            state[name].zero_()
        network = cls(shape, host.config.num_labels, loading.saved_attention(content) or {"name": "softmax"}, host)
        network.lacking = [f"hf.{name}" for name in missing]
        network.unused = [name for name in unused if ".variant." not in name]
        return network

    @property
    def labels(self) -> list[str]:
        """The name of each logit. `LABEL_3`, which transformers makes up, becomes `3`."""
        names = self.hf.config.id2label
        return [] if self.lacking else [re.sub(r"^LABEL_(?=\d+$)", "", str(names[row])) for row in range(len(names))]

    def _run(self, **inputs: Any) -> tuple[Tensor, Extras]:
        if self.hf.config._attn_implementation != NAME:
            return self.hf(**inputs).logits, Extras({}, None)
        call = Call(returns_extras=True)
        logits = self.hf(**inputs, variant_call=call).logits
        losses = list(call.auxiliary_losses.values())
        return logits, Extras(call.statistics, torch.stack(losses).sum() if losses else None)

    @property
    def label(self) -> str:
        return self.shape.content["model_type"]

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if name.endswith(("cls_token", "position_embeddings"))}

    def set_activation_checkpointing(self) -> None:
        # transformers 5 renames the method in one of its releases.
        enable = getattr(self.hf, "activation_checkpointing_enable", None) or self.hf.gradient_checkpointing_enable
        try:
            enable({"use_reentrant": False})
        except ValueError as error:
            raise UserError(f"A {self.label} model has no activation_checkpointing; leave it out.") from error

    def head_names(self) -> list[str]:
        """A distilled model has two heads."""
        *others, last = [(name, one) for name, one in self.named_modules() if isinstance(one, nn.Linear)]
        heads = [*(one for one in others if one[0].endswith("cls_classifier")), last]
        return list(
            dict.fromkeys([*(f"{name}.{key}" for name, one in heads for key in one.state_dict()), *self.lacking])
        )

    def require_loaded(self, added: list[str]) -> None:
        if missing := [name for name in added if not _HEAD.fullmatch(name) and ".variant." not in name]:
            raise UserError(f"The weights of init_from lack {some_of(missing)}; leave model.source out.")


@register_backbone("hf")
class HFImageClassifier(HFBackbone):
    config_class = HFImageConfig
    model_class = ImageClassifier
    auto_class = "AutoModelForImageClassification"
    title = "image classifier"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        for name, weight in self.named_parameters():
            if name.endswith("mask_token"):  # It is for pretraining, and gets no gradient.
                weight.requires_grad_(False)
        self._options = self._options_for(self.shape.image_size)

    def _options_for(self, size: int) -> dict[str, bool]:
        """At another size than that of its config, a model that has positions is asked to resize them."""
        own = getattr(self.hf.config, "image_size", size)
        if as_list(own)[0] == size:
            return {}
        can_resize = "interpolate_pos_encoding" in inspect.signature(self.hf.forward).parameters
        options, training = {"interpolate_pos_encoding": True} if can_resize else {}, self.hf.training
        try:
            with torch.no_grad():
                self.hf.eval()(pixel_values=torch.zeros(1, 3, size, size), **options)
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"This {self.label} model was made for {own} px, and fails at {size} ({first_line(error)[:100]}); "
                f"set model.image_size={own}, or give its image processor that size."
            ) from error
        self.hf.train(training)
        return options

    def forward_with_extras(self, images: Tensor) -> tuple[Tensor, Extras]:
        return self._run(pixel_values=images, **self._options)


@register_backbone("hf_text")
class HFTextClassifier(HFBackbone):
    config_class = HFTextConfig
    model_class = TextClassifier
    auto_class = "AutoModelForSequenceClassification"
    title = "text classifier"

    @classmethod
    def _content(cls, shape: Any) -> dict[str, Any]:
        """A decoder finds a sentence's last token by the padding's id."""
        return super()._content(shape) | {"pad_token_id": shape.text_tokenizer.pad_id, "use_cache": False}

    def forward_with_extras(self, tokens: TokenBatch) -> tuple[Tensor, Extras]:  # type: ignore[override]
        types = {"token_type_ids": tokens.types} if self.shape.text_tokenizer.has_types else {}
        return self._run(input_ids=tokens.ids, attention_mask=tokens.real, **types)


class HFLanguageModel(HFBackbone):
    """It is scored, and not trained here."""

    config_class = HFTextConfig
    model_class = SubwordLanguageModel
    auto_class = "AutoModelForCausalLM"
    title = "causal language model"

    def forward_with_extras(self, tokens: Tensor) -> tuple[Tensor, Extras]:
        return self._run(input_ids=tokens, use_cache=False)

    def losses(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Extras]:
        """−log p of each target that is scored, as one flat tensor."""
        windows = max(1, _LOGITS_AT_ONCE // (tokens.shape[1] * self.hf.config.vocab_size))
        parts = []
        for inputs, wanted in zip(tokens.split(windows), targets.split(windows), strict=True):
            scored = wanted != NOT_SCORED
            parts.append(cross_entropy(self(inputs)[scored].float(), wanted[scored], reduction="none"))
        return torch.cat(parts), Extras({}, None)


def _kind_of(source: WeightSource, content: Mapping[str, Any]) -> type[HFBackbone]:
    """By the class that it was saved from. Where transformers has no class of that name, by its config."""
    transformers, config = loading.library(), type(loading.build_config(content))
    saved_as = next(iter(content.get("architectures") or ()), "")
    kinds = [
        (kind, getattr(transformers, kind.auto_class)._model_mapping)
        for kind in (HFImageClassifier, HFTextClassifier, HFLanguageModel)
    ]
    fitting = {kind: [one.__name__ for one in as_list(classes[config])] for kind, classes in kinds if config in classes}
    for kind, names in fitting.items():
        if saved_as in names:
            return kind
    if hasattr(transformers, saved_as) or not fitting:
        raise UserError(
            f"{source} is a {saved_as or content['model_type']}, which is neither a classifier nor a causal language "
            f"model; fine-tune it first, with init_from={source}."
        )
    is_decoder = config not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if HFLanguageModel in fitting and is_decoder and "id2label" not in content and "Classif" not in saved_as:
        return HFLanguageModel
    return next(iter(fitting))


def load_hf_model(source: WeightSource) -> Model:
    """An image classifier, a text classifier or a causal language model."""
    content = loading.read_config(source)
    kind = _kind_of(source, content)
    if kind is not HFLanguageModel and content.get("problem_type") in ("regression", "multi_label_classification"):
        raise UserError(f"{source} is made for {content['problem_type']}; choose a model that picks one class.")
    model: Any
    if kind is HFLanguageModel:
        model = SubwordLanguageModel(HFLanguageModel.load(source)).eval()
    else:
        config_class: Any = kind.config_class
        model = config_class(config="{}").load_pretrained(source)
    if model.network.lacking:
        raise UserError(f"{source} has no weights for {some_of(model.network.lacking)}; fine-tune it with init_from.")
    is_own_class = type(model.network.hf).__name__ not in (content.get("architectures") or ())
    if is_own_class and (unused := [name for name in model.network.unused if ".pooler." not in name]):
        raise UserError(
            f"{source} has weights that transformers' {kind.title} lacks ({some_of(unused)}), and a model's own code "
            "is never run; load it yourself, and give the module to robust_attention.evaluate."
        )
    if kind is HFLanguageModel:
        return model
    if len(set(model.classes)) < max(len(model.classes), 2):
        raise UserError(f"{source} has fewer than two labels, or one label twice; mend id2label in its config.json.")
    return model
