"""Checks that a run goes on with the data and the code that it began with."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from robust_attention.errors import some_of
from robust_attention.models.behaviour import measure_code
from robust_attention.runs.folder import RunFolder, unless_damaged
from robust_attention.runs.identity import Identity, data_digest, require_allowed
from robust_attention.training.module import TaskModule
from robust_attention.training.run_lock import saved_run


def identify_run(folder: RunFolder, module: TaskModule, allowed: Collection[str]) -> Identity:
    """The identity to train under. Raises if the folder holds a run of other data or code. Writes nothing."""
    hashes, code = module.data.train_hashes(), measure_code(module.model)
    if not folder.checkpoints() and not folder.results_file.exists():
        data = [] if hashes is None else [data_digest(hashes)]
        return Identity(data=data, code=[code], turns_images=module.data.turns_images())
    stored = unless_damaged(lambda: Identity.read(folder))
    if stored is None:
        stored = Identity.from_stored((saved_run(folder.checkpoints()) or {}).get("identity")) or Identity()
    identity = stored.continued(hashes, code, folder, allowed)
    if (unless_damaged(folder.status) or {}).get("state") == "finished":  # No change can reach its weights.
        return replace(identity, data=stored.data or identity.data, code=stored.code or identity.code)
    return identity


def require_same_helpers(
    run: Mapping[str, Any], module: TaskModule, folder: RunFolder, allowed: Collection[str]
) -> None:
    """A helper may also serve the data, the loss or a callback, where `measure_code` would not see an edit."""
    before, now = run.get("plugin_helpers"), module.plugin_helpers
    if before is not None and before != now:
        changed = sorted(name for name in before | now if before.get(name) != now.get(name))
        cause = f"The plug-in's helper {some_of(changed)} has changed since {folder.path} was trained"
        require_allowed("code", allowed, cause)
