"""Which attention each layer of a model gets."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from robust_attention.attention.interface import Site, Variant
from robust_attention.attention.registry import HOST_SETTINGS, variant_class, variant_options
from robust_attention.attention.softmax import Softmax
from robust_attention.core.plugins import blaming, helpers_of, plugin_of
from robust_attention.core.validation import as_list, require_flag, require_integer, require_known
from robust_attention.errors import UserError

Layers = Sequence[int] | int | str


class AttentionPlan:
    """The variant `name` in `layers`, and softmax in the others. Unset settings take its defaults."""

    _may_be_empty = False

    def __init__(
        self, depth: int, /, name: str, layers: Layers | None = None, share_qk: bool | None = None, **options: Any
    ) -> None:
        self.name, self.depth = name, depth
        self._variant = variant = variant_class(name)
        defaults = variant_options(variant)
        require_known(f"attention={name}", options, [*HOST_SETTINGS[1:], *defaults])
        self.options = {key: _typed_like(defaults[key], value) for key, value in (defaults | options).items()}
        for option, value in self.options.items():
            if value is inspect.Parameter.empty:
                raise UserError(f"attention.{option} has no default; give it a value.")

        self.layers = self._choose_layers("attention.layers", layers)
        if not self.layers and not self._may_be_empty:
            raise UserError(
                f"attention.layers leaves {name} no layer of the model's {depth}; "
                "give a list such as [0,1], or all, or a larger model.depth."
            )
        self.share_qk = require_flag("attention.share_qk", variant.default_share_qk if share_qk is None else share_qk)
        no_queries_anywhere = len(self.layers) == depth and not variant.uses_queries
        self.share_qk |= no_queries_anywhere
        if no_queries_anywhere and share_qk is False:
            raise UserError(
                f"attention.share_qk=false would change nothing, for {name} uses no queries and is in "
                "every layer; leave it out, or give fewer attention.layers."
            )

    def build(self, site: Site) -> Variant:
        if site.layer not in self.layers:
            return Softmax(site)
        with blaming(self._variant):
            variant = self._variant(site, **self.options)
        if "site" not in vars(variant):
            raise UserError(f"The __init__ of '{self.name}' must start with super().__init__(site).")
        return variant

    def variants(self, site: Callable[[int], Site]) -> list[Variant]:
        """Building them lets a variant refuse its options or a layer, before there is a model."""
        return [self.build(site(layer)) for layer in self.layers]

    def settings(self) -> dict[str, Any]:
        """Every setting spelled out, in one form, so that equal plans have equal settings."""
        return {"name": self.name, "layers": self._spell_layers(), "share_qk": self.share_qk, **self.options}

    def plugin_source(self) -> str | None:
        """A hash of the file of a variant from outside the package, whose code may change between runs."""
        return plugin["source"] if (plugin := self.plugin()) else None

    def plugin(self) -> dict[str, str] | None:
        return plugin_of(self._variant)

    def plugin_helpers(self) -> dict[str, str]:
        return helpers_of(self._variant)

    def changed_settings(self) -> dict[str, Any]:
        """The settings that differ from the variant's defaults."""
        defaults = {"share_qk": self._variant.default_share_qk, **variant_options(self._variant)}
        changed = {key: value for key, value in self.settings().items() if value != defaults.get(key, value)}
        return changed if self._in_usual_layers() else {"layers": self._spell_layers(), **changed}

    def _possible_layers(self) -> list[int]:
        return list(range(self._variant.first_layer, self.depth))

    def _spell_layers(self) -> list[int] | str:
        return "all" if self.layers == self._possible_layers() else self.layers

    def _in_usual_layers(self) -> bool:
        usual = self._variant.default_layers
        return self.layers == (self._possible_layers() if usual == "all" else [*usual])

    def _choose_layers(self, key: str, layers: Layers | None) -> list[int]:
        layers = self._variant.default_layers if layers is None else layers
        if layers == "all":
            return self._possible_layers()
        if isinstance(layers, str):
            raise UserError(f"{key} is {layers!r}; give a list such as [0,1], or all.")
        indices = sorted(
            {
                require_integer(f"An entry of {key}", index, 0)
                for index in (layers if isinstance(layers, range) else as_list(layers))
            }
        )
        first = self._variant.first_layer
        if indices and indices[-1] >= self.depth:
            raise UserError(
                f"{key} names layer {indices[-1]}, but the model has {self.depth} layers; "
                f"choose from {first} to {self.depth - 1}."
            )
        if indices and indices[0] < first:
            raise UserError(
                f"{key} names layer {indices[0]}, but {self.name} needs the values of the layer before it; "
                f"choose layers from {first} on, or all."
            )
        return indices


class EncoderDecoderPlan(AttentionPlan):
    """The encoder's plan. `decoder` has the same variant and options in layers of its own, or in none."""

    _may_be_empty = True

    def __init__(
        self,
        depth: int,
        decoder_depth: int,
        /,
        decoder_layers: Layers | None = None,
        decoder_share_qk: bool | None = None,
        **attention: Any,
    ) -> None:
        super().__init__(depth, **attention)
        self.decoder: AttentionPlan = copy.copy(self)
        self.decoder.depth = decoder_depth
        self.decoder.layers = self.decoder._choose_layers("attention.decoder_layers", decoder_layers)
        if not self.layers and not self.decoder.layers:
            raise UserError(f"attention.layers and attention.decoder_layers leave {self.name} no layer; give it one.")
        if decoder_share_qk is not None:
            self.decoder.share_qk = require_flag("attention.decoder_share_qk", decoder_share_qk)

    def encoder_settings(self) -> dict[str, Any]:
        return super().settings() if self.layers else {"name": "softmax", "share_qk": self.share_qk}

    def settings(self) -> dict[str, Any]:
        decoder = {"decoder_layers": self.decoder._spell_layers(), "decoder_share_qk": self.decoder.share_qk}
        return super().settings() | decoder

    def changed_settings(self) -> dict[str, Any]:
        unusual = {
            "decoder_layers": not self.decoder._in_usual_layers(),
            "decoder_share_qk": self.decoder.share_qk != self.share_qk,
        }
        return super().changed_settings() | {key: self.settings()[key] for key in unusual if unusual[key]}


def _typed_like(default: Any, value: Any) -> Any:
    """`lam=4` and `lam=4.0` are one experiment."""
    return float(value) if type(default) is float and type(value) is int else value
