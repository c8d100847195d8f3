"""Splits that Hugging Face `datasets` reads: of a Hub name, of local parquet files, or of WebDataset shards."""

import errno
import hashlib
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robust_attention.errors import UserError, first_line, some_of
from robust_attention.files import is_writable, read_json, write_json
from robust_attention.hashing import digest

log = logging.getLogger(__name__)

HUB_PREFIX = re.compile(r"hf:(//)?(datasets/)?")
VALIDATION_NAMES = ("val", "validation", "valid")

_BUILDERS = {".parquet": "parquet", ".tar": "webdataset"}
_PROBED_BYTES = 1 << 16
_TAR_END = bytes(1024)
_CANNOT_WRITE = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT)


def split_name(name: object) -> str:
    """One name for the validation split, however it is spelled. None means that split."""
    return "validation" if name is None or name in VALIDATION_NAMES else str(name)


def find_shards(root: Path) -> list[Path]:
    found = (file for depth in range(3) for suffix in _BUILDERS for file in root.glob("*/" * depth + "*" + suffix))
    shown = (file for file in found if not any(part.startswith(".") for part in file.relative_to(root).parts))
    # Shard 2 comes before shard 10, or a text would be read out of order.
    return sorted(shown, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))


def _split_of(shard: Path, wanted: str) -> str | None:
    """The outermost part of the path that names one split decides: `val/train-0.parquet` is validation data."""
    for part in map(str.lower, shard.parts):
        names = {"train", "test", *VALIDATION_NAMES, wanted.lower()}
        found = {name for name in names if re.search(rf"(?<![a-z]){re.escape(name)}(?![a-z])", part)}
        found = {name for name in found if not any(name != other and name in other for other in found)}
        if len(found) == 1:
            return found.pop()
    return None


def _warn_if_cut_short(shards: Sequence[Path]) -> None:
    for shard in (shard for shard in shards if shard.suffix == ".tar"):
        with shard.open("rb") as stream:
            stream.seek(max(shard.stat().st_size - len(_TAR_END), 0))
            if stream.read() != _TAR_END:
                log.warning("%s seems cut short, so it may lack images; fetch it again.", shard)


def _shard_stamp(shard: Path) -> list[Any]:
    """`datasets` notices only a new time. A parquet file's end describes all of its rows."""
    status = shard.stat()
    with shard.open("rb") as stream:
        stream.seek(max(status.st_size - _PROBED_BYTES, 0))
        return [status.st_size, status.st_mtime_ns, hashlib.sha256(stream.read()).hexdigest()]


def _builder_arguments(shards: Sequence[Path]) -> tuple[list[str], dict[str, Any]]:
    # `datasets` takes paths as patterns.
    files = [re.sub(r"([*?[])", r"[\1]", str(shard.absolute())) for shard in shards]
    return [_BUILDERS[shards[0].suffix], digest(list(map(_shard_stamp, shards)))], {"data_files": files}


def _converted(key: Any, load: Callable[[], Any]) -> Any:
    """Loads a split, and notes its files. `datasets` takes a lock even to read, so a read-only cache needs the note."""
    import datasets

    cache = Path(datasets.config.HF_DATASETS_CACHE).expanduser()
    note = cache / "single_splits" / f"{digest(key, 24)}.json"
    if note.is_file() and not is_writable(cache):
        return datasets.concatenate_datasets([datasets.Dataset.from_file(name) for name in read_json(note)["files"]])
    dataset = load()
    write_json(note, {"files": [file["filename"] for file in dataset.cache_files]})
    return dataset


def dataset_stamp(dataset: Any) -> str:
    """`datasets` names its converted files after their origin's revision, or the shards' stamps."""
    return digest([file["filename"] for file in dataset.cache_files])


def pick_column(dataset: Any, candidates: Sequence[str], origin: str) -> str:
    for name in candidates:
        if name in dataset.column_names:
            return name
    raise UserError(
        f"None of the columns of {origin} ({some_of(dataset.column_names, 6)}) is named "
        f"{' or '.join(candidates[:3])}; rename one."
    )


@dataclass(frozen=True)
class DatasetSplits:
    """`root` is `hf:<name>[:<config>]`, or a folder of shards that have their split's name in their path."""

    root: str
    default_configs: Mapping[str, str] = field(default_factory=dict)
    hub_options: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # for some names on the Hub

    def origin(self, split: str) -> str:
        return f"the split '{split}' of {self.root}"

    def has(self, split: str) -> bool:
        if HUB_PREFIX.match(self.root):
            return split in self._hub_split_names()
        return bool(self.shards(split))

    def find(self, names: Sequence[str], key: str) -> str:
        """The first of those names that is a split."""
        for name in names:
            if self.has(name):
                return name
        raise UserError(
            f"{self.root} has no split '{names[0]}'; name one with data.{key}. "
            "A shard's path must hold its split's name."
        )

    def shards(self, split: str) -> list[Path]:
        shards = find_shards(Path(self.root))
        return [file for file in shards if _split_of(file.relative_to(self.root), split) == split.lower()]

    def open(self, split: str) -> Any:
        import datasets

        if HUB_PREFIX.match(self.root):
            return _converted([self._hub_cache().name, split], lambda: self._open_on_hub(split))
        shards = self.checked_shards(split)
        _warn_if_cut_short(shards)
        if shards[0].suffix == ".parquet":
            import pyarrow.parquet

            if not any(self._ask(pyarrow.parquet.read_metadata, shard).num_rows for shard in shards):
                raise UserError(f"There are no rows in {self.origin(split)}; give a split with some.")
        arguments, options = _builder_arguments(shards)
        return _converted(
            [arguments, options], lambda: self._ask(datasets.load_dataset, *arguments, **options, split="train")
        )

    def checked_shards(self, split: str) -> list[Path]:
        shards = self.shards(split)
        if len({shard.suffix for shard in shards}) > 1:
            raise UserError(f"{self.root} mixes parquet and tar files; keep one kind in that folder.")
        if len({shard.name for shard in shards}) < len(shards):
            folders = some_of(sorted({str(shard.parent) for shard in shards}))
            raise UserError(f"{self.root} holds several versions of a data set ({folders}); set data.root to one.")
        total = re.search(r"-of-(\d+)", shards[0].name)
        if total and len(shards) < int(total[1]):
            log.warning("Only %d of the %d shards of %s are there.", len(shards), int(total[1]), self.origin(split))
        return shards

    def _hub_split_names(self) -> list[str]:
        """Asks the Hub, and keeps the answer: offline, `datasets` knows only the splits of a set fetched whole."""
        import datasets

        file = self._hub_cache() / "splits.json"
        try:
            names = list(map(str, self._ask_hub(datasets.get_dataset_split_names)))
        except UserError:
            if not file.is_file():
                raise
            return read_json(file)["splits"]
        with suppress(OSError):  # A read-only cache may still have the data.
            write_json(file, {"splits": names})
        return names

    def _open_on_hub(self, split: str) -> Any:
        """Fetches that split alone, unless the whole set is cached. `load_dataset(split=...)` would fetch them all."""
        import datasets

        with suppress(UserError):  # Offline, there is no builder for a set that is not cached whole.
            whole = self._ask_hub(datasets.load_dataset_builder)
            if Path(whole.cache_dir, datasets.config.DATASET_INFO_FILENAME).is_file():
                return self._ask(whole.as_dataset, split)
        # In a cache of its own, or `load_dataset` would later take this split for the whole set.
        builder = self._ask_hub(datasets.load_dataset_builder, cache_dir=str(self._hub_cache() / digest(split)))
        for by_split in (builder.config.data_files or {}, builder.info.splits or {}):
            for other in [name for name in by_split if name != split]:
                del by_split[other]
        builder.info.size_in_bytes = None  # Or it would insist on disk space for the whole set.
        self._ask(builder.download_and_prepare)
        return self._ask(builder.as_dataset, split)

    def _hub_cache(self) -> Path:
        import datasets

        name, config = self._hub_name()
        folder = f"{Path(name).name}-{digest([name, config, self.hub_options.get(name)], 8)}"
        return Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "single_splits" / folder

    def _hub_name(self) -> tuple[str, str | None]:
        """The set's name and its config's."""
        name, _, config = HUB_PREFIX.sub("", self.root, count=1).partition(":")
        return name, config or self.default_configs.get(name)

    def _ask_hub(self, function: Any, **options: Any) -> Any:
        name, config = self._hub_name()
        return self._ask(function, name, config, **self.hub_options.get(name, {}), **options)

    def _ask(self, function: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except Exception as error:  # Network, Arrow and tar errors share no base class.
            advice = (
                "check the name and the network, and run `hf auth login` for a gated set"
                if HUB_PREFIX.match(self.root)
                else "fetch the damaged shard again"
            )
            if getattr(error.__cause__ or error, "errno", None) in _CANNOT_WRITE:
                advice = "set HF_DATASETS_CACHE to a folder with room, that you can write to"
            cause = first_line(error.__cause__ or error)
            raise UserError(f"{self.root} cannot be read ({cause}); {advice}.") from error
