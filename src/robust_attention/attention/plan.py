"""Which attention each layer of a model gets."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from robust_attention.attention.interface import Site, Variant
from robust_attention.attention.registry import HOST_SETTINGS, variant_class, variant_options
from robust_attention.attention.softmax import Softmax
from robust_attention.errors import UserError
from robust_attention.options import CountOrZero, as_list, require, require_known
from robust_attention.plugins.loading import helpers_of, plugin_of, wrap_plugin_errors
from robust_attention.runs.settings import flatten

Layers = Sequence[int] | int | str


class Choice:
    """A variant with its options. Unset ones take its defaults."""

    def __init__(self, key: str, name: str, options: Mapping[str, Any], host_keys: Sequence[str] = ()) -> None:
        self.key, self.name, self.variant = key, name, variant_class(name)
        self.defaults = variant_options(self.variant)
        require_known(f"{key}={name}", options, [*host_keys, *self.defaults])
        self.options = {key: _typed_like(default, options.get(key, default)) for key, default in self.defaults.items()}
        for option, value in self.options.items():
            if value is inspect.Parameter.empty:
                raise UserError(f"{key}.{option} has no default; give it a value.")
        self.uses_queries, self.default_share_qk = self.variant.query_defaults(self.options)

    def build(self, site: Site) -> Variant:
        try:
            with wrap_plugin_errors(self.variant):
                variant = self.variant(site, **self.options)
        except UserError as error:
            if self.key == "attention":
                raise
            raise UserError(str(error).replace("attention.", f"{self.key}.")) from error
        if "site" not in vars(variant):
            raise UserError(f"The __init__ of '{self.name}' must start with super().__init__(site).")
        listed, parameters = variant.no_weight_decay, dict(variant.named_parameters())
        if not isinstance(listed, tuple | list | set) or not parameters.keys() >= set(listed):
            raise UserError(
                f"no_weight_decay of '{self.name}' must be a tuple of its parameters' names; "
                f"choose from {tuple(parameters)}."
            )
        return variant

    def stored_options(self) -> dict[str, Any]:
        # Not `variant.added_options`: a subclass with an `__init__` of its own may have had such an option all along.
        added = next(vars(kind) for kind in self.variant.__mro__ if "__init__" in vars(kind)).get("added_options", ())
        return {key: value for key, value in self.options.items() if key not in added or value != self.defaults[key]}

    def changed_options(self) -> dict[str, Any]:
        return {key: value for key, value in self.options.items() if value != self.defaults[key]}

    def plugin_source(self) -> str | None:
        """A hash of the file of a variant from outside the package, whose code may change between runs."""
        return plugin["source"] if (plugin := plugin_of(self.variant)) else None


def _choose_others(others: Any) -> Choice | None:
    """`attention.others` is a name, or a name with options. Plain softmax is the same as none."""
    if others is None:
        return None
    options = dict(others) if isinstance(others, Mapping) else {"name": others}
    if "name" not in options:
        raise UserError("attention.others has options and no variant; add attention.others.name=<variant>.")
    choice = Choice("attention.others", options.pop("name"), options)
    return None if choice.variant is Softmax and not choice.changed_options() else choice


class AttentionPlan:
    """The variant `name` in `layers`, and `others`, by default softmax, in the rest. Unset settings take defaults."""

    _may_be_empty = False

    def __init__(
        self, depth: int, /, name: str, layers: Layers | None = None, share_qk: bool | None = None, **options: Any
    ) -> None:
        self.name, self.depth, self._variant = name, depth, variant_class(name)
        # A plug-in may have an option of that name.
        self.others = (
            None if "others" in variant_options(self._variant) else _choose_others(options.pop("others", None))
        )
        self.main = Choice("attention", name, options, [*HOST_SETTINGS[1:], "others"])
        self.options = self.main.options

        self.layers = self._choose_layers("attention.layers", layers)
        if not self._may_be_empty:
            if not self.layers:
                raise UserError(
                    f"attention.layers leaves {name} no layer of the model's {depth}; "
                    "give a list such as [0,1], or all, or a larger model.depth."
                )
            self._require_room_for_others(len(self.layers) < depth)
        self.share_qk = self._choose_tying(share_qk)

    def _require_room_for_others(self, has_room: bool) -> None:
        if self.others is not None and not has_room:
            raise UserError(
                f"{self.name} is in every layer, which leaves none for attention.others={self.others.name}; "
                "give fewer attention.layers."
            )

    def _choose_tying(self, share_qk: bool | None) -> bool:
        main, others = self.main, self.others
        if share_qk is None and others is not None and others.default_share_qk != main.default_share_qk:
            tied, free = (main, others) if main.default_share_qk else (others, main)
            raise UserError(
                f"{tied.key}={tied.name} ties q to k in every layer, and {free.key}={free.name} does not; add "
                f"attention.share_qk=true to tie them for both, or attention.share_qk=false to keep the queries."
            )
        others_use_queries = len(self.layers) < self.depth and (others is None or others.uses_queries)
        if main.uses_queries or others_use_queries:
            return require("attention.share_qk", main.default_share_qk if share_qk is None else share_qk, bool)
        if share_qk is not None and not require("attention.share_qk", share_qk, bool):
            raise UserError(
                f"attention.share_qk=false would change nothing, for {self.name} uses no queries and is in "
                "every layer; leave it out, or give fewer attention.layers."
            )
        return True

    @property
    def choices(self) -> list[Choice]:
        return [self.main] if self.others is None else [self.main, self.others]

    def build(self, site: Site) -> Variant:
        site = replace(site, depth=self.depth)
        if site.layer in self.layers:
            return self.main.build(site)
        return Softmax(site) if self.others is None else self.others.build(site)

    def ties_queries(self, variant: Variant, asked: bool | None) -> bool:
        """For a model that has trained queries: the other layers keep theirs, unless `share_qk` was asked for."""
        return not variant.uses_queries or (self.share_qk if variant.site.layer in self.layers else bool(asked))

    def variants(self, site: Callable[[int], Site]) -> list[Variant]:
        """Building them lets a variant refuse its options or a layer, before there is a model."""
        return [self.build(site(layer)) for layer in (self.layers if self.others is None else range(self.depth))]

    def settings(self) -> dict[str, Any]:
        """Every setting spelled out, in one form, so that equal plans have equal settings."""
        settings: dict[str, Any] = {"name": self.name, "layers": self._spell_layers(), "share_qk": self.share_qk}
        settings |= self.main.stored_options()
        if self.others is not None:
            settings["others"] = {"name": self.others.name, **self.others.stored_options()}
        return settings

    def hashed_settings(self) -> dict[str, Any]:
        """Like devices, backends differ only in rounding, so a run may resume with another."""
        settings: dict[str, Any] = self.settings() | {"backend": None}
        if self.others is not None:
            settings["others"].pop("backend", None)
        return settings

    def plugin_source(self) -> str | None:
        return self.main.plugin_source()

    def plugin(self) -> dict[str, str] | None:
        return plugin_of(self._variant)

    def plugin_helpers(self) -> dict[str, str]:
        return {name: source for choice in self.choices for name, source in helpers_of(choice.variant).items()}

    def changed_settings(self) -> dict[str, Any]:
        """The settings that differ from the variants' defaults."""
        changed: dict[str, Any] = {} if self._in_usual_layers() else {"layers": self._spell_layers()}
        if self.share_qk != self.main.default_share_qk:
            changed["share_qk"] = self.share_qk
        changed |= self.main.changed_options()
        if self.others is not None:
            options = {key: value for key, value in self.others.changed_options().items() if key != "backend"}
            changed |= flatten({"others": {"name": self.others.name, **options}})
        return changed

    def _possible_layers(self) -> list[int]:
        return list(range(self._variant.first_layer, self.depth))

    def _spell_layers(self) -> list[int] | str:
        return "all" if self.layers == self._possible_layers() else self.layers

    def _in_usual_layers(self) -> bool:
        usual = self._variant.default_layers
        return self.layers == (self._read_layers("default_layers", usual) if isinstance(usual, str) else [*usual])

    def _choose_layers(self, key: str, layers: Layers | None) -> list[int]:
        chosen = self._read_layers(key, layers)
        if self.others is not None and (lacking := set(range(self.others.variant.first_layer)) - set(chosen)):
            if min(lacking) < self._variant.first_layer:
                raise UserError(
                    f"{self.name} and {self.others.name} both need the values of an earlier layer, so neither can take "
                    f"layer {min(lacking)}; choose another attention.others."
                )
            raise UserError(
                f"{key} leaves layer {min(lacking)} to attention.others, but {self.others.name} needs the values of "
                f"an earlier layer; add {min(lacking)} to {key}."
            )
        return chosen

    def _read_layers(self, key: str, layers: Layers | None) -> list[int]:
        layers = self._variant.default_layers if layers is None else layers
        if layers == "all":
            return self._possible_layers()
        if layers == "last":
            return self._possible_layers()[-1:]
        if isinstance(layers, str):
            raise UserError(f"{key} is {layers!r}; give a list such as [0,1], or all, or last.")
        indices = sorted(
            {
                require(f"An entry of {key}", index, CountOrZero)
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
                f"{key} names layer {indices[0]}, but {self.name} needs the values of an earlier layer; "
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
        self._require_room_for_others(len(self.layers) < depth or len(self.decoder.layers) < decoder_depth)
        if decoder_share_qk is not None:
            self.decoder.share_qk = require("attention.decoder_share_qk", decoder_share_qk, bool)

    def encoder_settings(self) -> dict[str, Any]:
        settings = super().settings()
        if not self.layers:
            others = settings["others"] if self.others else {"name": "softmax"}
            return others | {"share_qk": self.share_qk if self.others is None or self.others.uses_queries else None}
        if self.others is not None and len(self.layers) == self.depth:
            del settings["others"]
        return settings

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
