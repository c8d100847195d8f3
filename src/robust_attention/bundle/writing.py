"""Copies what `report` reads of some runs into a new folder, with their plug-ins, commands and table files."""

import csv
import io
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from robust_attention.bundle.anonymiser import Anonymiser
from robust_attention.errors import UserError
from robust_attention.files import read_json, read_text, visible_files, write_json, write_text
from robust_attention.report.load import ScoredRun
from robust_attention.runs.commands import Command, readable_commands, trials_file, write_commands
from robust_attention.runs.folder import RunFolder, unless_damaged
from robust_attention.runs.records import ResultStore
from robust_attention.runs.settings import flatten

_OVERRIDE = re.compile(r"""([\w./]+)=(?:\[[^\]\s]*\]|[^\s"'\],]+)""")
_OF_A_SITE = ("logger.", "hydra.launcher.")  # Their values name accounts, teams and clusters.


def write_bundle(runs: Sequence[ScoredRun], tables: Sequence[Path], out: Path, with_weights: bool) -> list[str]:
    """The folder appears whole or not at all. Returns the user's own files whose text had to be changed."""
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=out.absolute().parent, prefix=f".{out.name}.partial"))
    try:
        bundle = _Bundle(scratch / "bundle", Anonymiser(path for run in runs for path in _paths_of(run)))
        for run in runs:
            bundle.add_run(run, with_weights)
        names = [bundle.copy_text(file, bundle.folder / bundle.anonymiser.text(file.name)) for file in tables]
        write_text(bundle.folder / "README.md", bundle.readme(names))
        bundle.folder.rename(out)
    finally:
        shutil.rmtree(scratch)
    return list(dict.fromkeys(bundle.changed))


def _paths_of(run: ScoredRun) -> Iterator[str]:
    folder = RunFolder(run.path)
    yield str(run.path)
    yield from (command.cwd for command in readable_commands(folder))
    for value in flatten(_config(folder)).values():
        yield from (one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str))


def _config(folder: RunFolder) -> dict[str, Any]:
    try:
        return yaml.safe_load(folder.config.read_bytes()) or {}
    except FileNotFoundError:
        return {}
    except yaml.YAMLError as error:
        raise UserError(f"{folder.config} is damaged; restore or delete it.") from error


def _without_commit(content: Any) -> Any:
    """A commit's hash leads to its repository. The hash of the source stays."""
    if isinstance(content, Mapping):
        return {key: None if key == "commit" else _without_commit(inner) for key, inner in content.items()}
    return content


class _Bundle:
    def __init__(self, folder: Path, anonymiser: Anonymiser) -> None:
        self.folder, self.anonymiser = folder, anonymiser
        self.changed: list[str] = []
        self._commands: list[tuple[str, Command]] = []  # each after its run's name
        self._trees: dict[tuple[str, ...], int] = {}
        self._files: dict[str, list[str]] = {}
        self._versions: dict[str, set[str]] = {}

    def add_run(self, run: ScoredRun, with_weights: bool) -> None:
        name = self._name_in_bundle(run)
        source, copy = RunFolder(run.path), RunFolder(self.folder / "runs" / name)
        if copy.exists():
            raise UserError(f"{run.path} differs from another run only by a person's name; rename its folder.")
        for file in (source.status_file, source.results_file, source.identity_file):
            if file.is_file() and (content := unless_damaged(partial(read_json, file))):
                write_json(copy.path / file.name, self._stored(content))
        for record in run.records:
            self._add_record(record, copy)
        if config := _config(source):
            kept = {key: value for key, value in config.items() if key not in ("logger", "run_dir", "runs_root")}
            write_text(copy.config, yaml.safe_dump(self._stored(kept), sort_keys=False, allow_unicode=True))
        if commands := list(map(self._command, readable_commands(source))):
            write_commands(copy, commands)
            self._commands += [(name, command) for command in commands]
        for file in (file for plugins in source.path.glob("plugins*") for file in visible_files(plugins)):
            if file.suffix == ".py":
                self.copy_text(file, copy.path / self.anonymiser.text(str(file.relative_to(source.path))))
        if run.tunings and not source.is_swap:
            runs_root = run.path / "../../../.."  # The run is in final/<task>/<settings>/<seed>.
            if (trials := trials_file(runs_root, run.results["task"])).is_file():
                self._add_trials(trials)
        if with_weights and not run.lost and not source.is_swap and "training" in run.results:
            self._add_weights(source, copy)

    def _name_in_bundle(self, run: ScoredRun) -> str:
        """Keeps <task>/<settings>/<seed>, and a swap's two folders. The user's folders above them become tree<n>."""
        parts, depth = Path(run.name).parts, 5 if RunFolder(run.path).is_swap else 3
        above, own = parts[:-depth], parts[-depth:]
        if above:
            number = self._trees.setdefault(above, len(self._trees) + 1)
            own = (f"tree{number}", *own)
        return self.anonymiser.text("/".join(own))

    def _stored(self, content: Any) -> Any:
        return self.anonymiser.content(_without_commit(content))

    def _add_record(self, record: Mapping[str, Any], copy: RunFolder) -> None:
        """Which samples were right stays, for paired tests. The predictions are most of a record's size."""
        per_sample = {
            cell: {key: value for key, value in stored.items() if key != "predictions"}
            for cell, stored in record["per_sample"].items()
        }
        ResultStore(copy).write_record(self._stored({**record, "per_sample": {}}) | {"per_sample": per_sample})
        for package, version in record["environment"].get("versions", {}).items():
            self._versions.setdefault(package, set()).add(version)

    def _command(self, command: Command) -> Command:
        def words(given: Sequence[str]) -> list[str]:
            return [self.anonymiser.word(one) for one in given if not one.lstrip("+~").startswith(_OF_A_SITE)]

        for name, text in command.files.items():
            text = _OVERRIDE.sub(lambda found: (words([found[0]]) or [f"{found[1]}=null"])[0], text)
            self._add_file(self.anonymiser.text(name), self.anonymiser.text(text))
        tunings, names = self.anonymiser.content([command.tunings, command.trial_of])
        line, overrides = words(command.line), words(command.overrides)
        return replace(command, line=line, overrides=overrides, tunings=tunings, trial_of=names, files={}, cwd=".")

    def _add_file(self, name: str, text: str) -> None:
        """A file of a command, such as its tuning file. Another version of it gets a folder of its own."""
        versions = self._files.setdefault(name, [])
        if text not in versions:
            versions.append(text)
            folder = "commands" if len(versions) == 1 else f"commands/version{len(versions)}"
            write_text(self.folder / folder / name, text)

    def _add_trials(self, file: Path) -> None:
        rows = csv.DictReader(io.StringIO(read_text(file)))
        text = io.StringIO()
        columns = [name for name in rows.fieldnames or () if name != "run"]
        writer = csv.DictWriter(text, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(self.anonymiser.content, rows))
        self._add_file(file.name, text.getvalue())

    def _add_weights(self, source: RunFolder, copy: RunFolder) -> None:
        """As an export, since a checkpoint has the whole config inside it."""
        from robust_attention.runs.checkpoints import read_checkpoint
        from robust_attention.runs.exports import CONFIG_NAME, write_export

        if not source.last_checkpoint.is_file():
            raise UserError(f"{source.last_checkpoint} is missing; restore it, or leave weights=true out.")
        checkpoint, folder = read_checkpoint(source.last_checkpoint), copy.path / "weights"
        write_export(folder, checkpoint, checkpoint["state_dict"], "raw", {})
        content = read_json(folder / CONFIG_NAME)
        # A vocabulary or a tokenizer may have an entry that looks like a path or a name.
        model = {key: self._stored(one) if key.endswith("plugin") else one for key, one in content["model"].items()}
        write_json(folder / CONFIG_NAME, self._stored(content | {"model": None}) | {"model": model})

    def copy_text(self, file: Path, copy: Path) -> str:
        """Returns the copy's name."""
        text = read_text(file)
        anonymous = self.anonymiser.source(text) if file.suffix == ".py" else self.anonymiser.text(text)
        if anonymous != text:
            self.changed.append(file.name)
            write_text(copy, anonymous)
        else:  # Byte for byte, so that a plug-in keeps its hash.
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return copy.name

    def readme(self, tables: Sequence[str]) -> str:
        reports = [["--table", name] for name in tables] or [[]]
        in_order = sorted(self._commands, key=lambda one: one[1].time)
        trainings = {name: command for name, command in self._commands if command.name == "train"}
        blocks = {
            "To make the tables, install robust-attention, and run in this folder:": [
                shlex.join(["robust-attention", "report", "runs", *options]) for options in reports
            ],
            "These commands made the runs and scores. Paths are cut short, and their files are in `commands/`.": list(
                dict.fromkeys(shlex.join(command.line) for _, command in in_order)
            ),
            "Each run on its own, with the plug-ins that its folder holds:": [
                shlex.join(["robust-attention", "train", *command.overrides]) for command in trainings.values()
            ],
            "The scores were made with these versions:": [
                f"{package} {' and '.join(sorted(versions))}" for package, versions in self._versions.items()
            ],
        }
        parts = [
            "# Results",
            "Each folder under `runs/` has a run's settings, its scores and the source of its plug-ins.",
        ]
        for text, lines in blocks.items():
            if lines:
                parts += [text, "\n".join(f"    {line}" for line in "\n".join(lines).splitlines())]
        return "\n\n".join(parts) + "\n"
