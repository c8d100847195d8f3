"""Decides whether two runs or scores have the same data and the same code.

A run's folder follows from its settings, which cover 16 of its images and the source of its plug-ins. The facts here
are stored beside that hash: a digest of every training sample, and what the model computes on fixed inputs
(`models/behaviour.py`). Resuming, `eval` and `report` all compare them through this module.
"""

import base64
import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from robust_attention.errors import UserError
from robust_attention.hashing import digest
from robust_attention.runs import schemas
from robust_attention.runs.folder import RunFolder, read_versioned, unless_damaged, write_versioned

# `id`; `values`, a few numbers for each tensor of the probe; hashes of the `plugins`' source, and of all `source`
# with the libraries' versions; and the `machine` that ran the probe.
CodeVersion = dict[str, Any]

# Relative to a tensor's norm. Between two kinds of CPU, Fourier attention differs by 2e-4 and 1e-2, and others by 4e-5.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = 5e-4, 5e-2
# Two splits of one data set may have a few samples in common by accident.
_SHARE_OF_ONE_SPLIT = 0.1


def hash_of(content: bytes) -> int:
    """64 bits, which stand for one sample."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def hashes_of(contents: Iterable[bytes]) -> np.ndarray:
    return np.fromiter(map(hash_of, contents), np.uint64)


def data_digest(hashes: np.ndarray) -> str:
    """Of the samples with these hashes, in any order."""
    return hashlib.sha256(np.sort(hashes).astype("<u8").tobytes()).hexdigest()[:16]


def split_record(hashes: np.ndarray) -> str:
    """What a checkpoint stores of its validation samples: four bytes of each."""
    return base64.b64encode(np.unique(hashes >> np.uint64(32)).astype("<u4").tobytes()).decode()


def was_chosen_on(trained: Mapping[str, Any], hashes: Callable[[], np.ndarray]) -> bool:
    """Whether the samples with those hashes are, wholly or in part, the ones that chose the weights.

    Args:
        trained: has `chosen_on` if validation chose the weights: a `split_record`, or None if that is unknown.
    """
    if "chosen_on" not in trained:
        return False
    if trained["chosen_on"] is None:
        return True
    try:
        scored = split_record(hashes())
    except UserError:  # A suite that needs these samples will say what is wrong.
        return True
    own, other = (np.frombuffer(base64.b64decode(one), "<u4") for one in (trained["chosen_on"], scored))
    return len(np.intersect1d(own, other)) > _SHARE_OF_ONE_SPLIT * min(len(own), len(other))


def same_code(one: CodeVersion, other: CodeVersion) -> bool:
    """Whether two versions compute the same, within rounding."""
    if one["source"] == other["source"] and one["machine"] != other["machine"]:
        return True  # Another CPU rounds differently, which a variant that sorts or selects can magnify.
    if not one["values"] or not other["values"]:  # The model does not run on a CPU.
        return one["values"] == other["values"] and one["plugins"] == other["plugins"]
    shared = one["values"].keys() & other["values"].keys()
    return all(_is_close(name, one["values"][name], other["values"][name]) for name in shared)


def _is_close(name: str, one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Each has a tensor's norm, and then its projections on fixed directions."""
    own, theirs = (list(map(float, values)) for values in (one, other))  # JSON holds a NaN as text.
    if not all(map(math.isfinite, own + theirs)):
        return math.isfinite(own[0]) == math.isfinite(theirs[0])
    tolerance = _GRADIENT_TOLERANCE if "gradient" in name else _OUTPUT_TOLERANCE
    return all(abs(a - b) <= tolerance * max(own[0], theirs[0]) + 1e-6 for a, b in zip(own, theirs, strict=True))


@dataclass(frozen=True)
class Identity:
    """What a run was trained on and with. A run that was allowed to resume after a change has several entries."""

    data: list[str] = field(default_factory=list)  # digests; empty if unknown, or if its settings cover every sample
    code: list[CodeVersion] = field(default_factory=list)  # empty if unknown
    swap: CodeVersion | None = None  # of the model with another attention, when that was first scored
    edits: list[CodeVersion] = field(default_factory=list)  # further versions that have scored the weights
    outputs: dict[str, list[float]] = field(default_factory=dict)  # of the trained weights, under the original code
    turns_images: bool = False  # whether a training image is turned by its EXIF tag
    taken_later: list[str] = field(default_factory=list)  # "code" and "data", if not found out during training
    broken: dict[str, Any] | None = None  # the `index` of a sample that stopped the run, and the digest of the `rest`

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        if not folder.identity_file.is_file():
            return None
        return cls.from_stored(read_versioned(folder.identity_file, schemas.StoredIdentity))

    @classmethod
    def known_of(cls, folder: RunFolder) -> Self:
        """Empty if the folder has none, or a damaged one."""
        return unless_damaged(lambda: cls.read(folder)) or cls()

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any] | None) -> Self | None:
        return (
            None if stored is None else cls(**{key: stored[key] for key in cls.__dataclass_fields__ if key in stored})
        )

    def write(self, folder: RunFolder) -> None:
        write_versioned(folder.identity_file, asdict(self))

    def continued(
        self, hashes: np.ndarray | None, code: CodeVersion, folder: RunFolder, allowed: Collection[str]
    ) -> Self:
        """The identity with which the run goes on. Raises unless each change is `allowed`.

        Args:
            hashes: of the training samples, as they are now.
        """
        data, versions, later = self.data, self.code, list(self.taken_later)
        if hashes is not None:
            now = data_digest(hashes)
            if not data:
                data, later = [now], [*later, "data"]
            elif self._was_repaired(hashes):
                data = [*data[:-1], now]
            elif now != data[-1]:
                require_allowed("data", allowed, f"The training data is not that which {folder.path} was trained on")
                data = [*data, now]
        if not versions:
            versions, later = [code], [*later, "code"]
        elif not same_code(versions[-1], code):
            cause = f"The code has changed since {folder.path} was trained, and its model computes something else"
            require_allowed("code", allowed, cause)
            versions = [*versions, code]
        return replace(self, data=data, code=versions, taken_later=later)

    def with_broken_sample(self, index: int, hashes: np.ndarray) -> Self:
        """Lets the run resume once that one sample has been replaced."""
        return replace(self, broken={"index": index, "rest": data_digest(np.delete(hashes, index))})

    def _was_repaired(self, hashes: np.ndarray) -> bool:
        if self.broken is None or self.broken["index"] >= len(hashes):
            return False
        return data_digest(np.delete(hashes, self.broken["index"])) == self.broken["rest"]

    def scored_with(
        self, code: CodeVersion, outputs: dict[str, list[float]], *, is_swap: bool, may_be_original: bool
    ) -> tuple[Self, str | None]:
        """The identity with that version noted, and the version's id if its scores have to be kept apart.

        Args:
            outputs: of the weights that are scored. An edit may show only at the values that they have learnt.
            may_be_original: false if a plug-in's text is known to have been edited.
        """
        original = self.swap if is_swap else next(reversed(self.code), None)
        noted = replace(self, outputs=outputs | self.outputs) if may_be_original else self
        if original is None and is_swap:
            return replace(noted, swap=code), None
        if original is None and may_be_original:
            return replace(noted, code=[code], taken_later=[*self.taken_later, "code"]), None
        code = _with_values(code, outputs)
        if original is not None and same_code(_with_values(original, self.outputs), code):
            return noted, None
        if known := next((edit for edit in self.edits if same_code(edit, code)), None):
            return self, known["id"]
        return replace(self, edits=[*self.edits, code]), code["id"]

    def merged(self, other: "Identity") -> Self:
        """With what only `other` knows."""
        own = {edit["id"] for edit in self.edits}
        return replace(
            self,
            data=self.data or other.data,
            code=self.code or other.code,
            swap=self.swap or other.swap,
            outputs=other.outputs | self.outputs,
            turns_images=self.turns_images or other.turns_images,
            edits=[*self.edits, *(edit for edit in other.edits if edit["id"] not in own)],
            taken_later=[*self.taken_later, *(key for key in other.taken_later if not getattr(self, key))],
        )


def _with_values(code: CodeVersion, values: Mapping[str, list[float]]) -> CodeVersion:
    return code | {"id": digest([code["id"], values], 8), "values": code["values"] | values} if code["values"] else code


def require_allowed(change: str, allowed: Collection[str], cause: str) -> None:
    if change not in allowed:
        raise UserError(
            f"{cause}; give another runs_root or run_dir to start a new run, or restore the {change}. "
            f"To go on with this run all the same, add allow_changed={change}."
        )


def code_names(histories: Sequence[Sequence[CodeVersion]]) -> list[str | None]:
    """A name for each list of versions, which is equal for lists that compute the same. None for an empty one."""
    known: list[CodeVersion] = []

    def name(version: CodeVersion) -> str:
        first = next((one for one in known if same_code(one, version)), None)
        if first is None:
            known.append(first := version)
        return first["id"]

    return ["+".join(map(name, history)) or None for history in histories]
