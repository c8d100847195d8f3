"""The commands that have worked on a run, and the jobs of a sweep that are still waiting for their turn."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from robust_attention.hashing import digest
from robust_attention.runs import schemas
from robust_attention.runs.folder import RunFolder, read_versioned, unless_damaged, write_versioned

_WAITING = ".waiting"


@dataclass(frozen=True)
class Command:
    """One job of a command line. It travels to the job's process as the `command` of its config."""

    name: str  # "train" or "eval"
    line: list[str]  # the whole command line, with its program
    overrides: list[str]  # of this job alone
    suites: list[str]
    tunings: list[schemas.Tuning] = field(default_factory=list)  # of a final run of `tune`
    trial_of: list[str] = field(default_factory=list)  # of a trial: its names under `variants`
    files: dict[str, str] = field(default_factory=dict)  # the text of its sweep file or tuning file, by name
    cwd: str = field(default_factory=lambda: str(Path.cwd()))
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="microseconds"))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{key: stored[key] for key in cls.__dataclass_fields__})


def trials_file(runs_root: Path, task: str) -> Path:
    """Where `tune` lists that task's trials."""
    return runs_root / "trials" / task / "trials.csv"


def read_commands(folder: RunFolder) -> list[Command]:
    """The latest comes last."""
    if not folder.commands_file.is_file():
        return []
    return list(map(Command.from_stored, read_versioned(folder.commands_file, schemas.Commands)["commands"]))


def readable_commands(folder: RunFolder) -> list[Command]:
    """A damaged file is named in a warning, and gives none."""
    return unless_damaged(lambda: read_commands(folder)) or []


def write_commands(folder: RunFolder, commands: Iterable[Command]) -> None:
    write_versioned(folder.commands_file, {"commands": list(map(asdict, commands))})


def add_command(folder: RunFolder, command: Command) -> None:
    """A command that is repeated is listed once."""
    folder.path.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.results_lock):
        earlier = readable_commands(folder)
        others = [one for one in earlier if (one.line, one.overrides) != (command.line, command.overrides)]
        write_commands(folder, [*others, command])


@dataclass(frozen=True)
class WaitingJob:
    """Stands for a training job until it has a run folder, whose name is not known before its data has been read."""

    file: Path
    command: Command
    run: str | None = None  # the job writes its folder here
    error: str | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any], command: Command) -> Self:
        parent = config["run_dir"] or Path(str(config["runs_root"]), str(config["task"]))
        name = digest([command.cwd, sorted(command.overrides)])
        return cls(Path(str(parent)).expanduser().absolute() / _WAITING / f"{name}.json", command)

    @classmethod
    def read(cls, file: Path) -> Self:
        stored = read_versioned(file, schemas.StoredWaitingJob)
        return cls(file, Command.from_stored(stored["command"]), stored["run"], stored["error"])

    @classmethod
    def all_below(cls, paths: Iterable[Path]) -> list[Self]:
        files = {file.resolve(): file for path in paths for file in path.glob(f"**/{_WAITING}/[!.]*.json")}
        jobs = (unless_damaged(partial(cls.read, file)) for file in files.values())
        return sorted(filter(None, jobs), key=lambda job: job.command.time)

    @property
    def has_run(self) -> bool:
        return self.run is not None and RunFolder(Path(self.run)).exists()

    def write(self) -> None:
        write_versioned(self.file, {"command": asdict(self.command), "run": self.run, "error": self.error})

    def start_in(self, folder: RunFolder) -> None:
        replace(self, run=str(folder.path.absolute())).write()

    def remove(self) -> None:
        self.file.unlink(missing_ok=True)
        with suppress(OSError):  # Other jobs are still waiting.
            self.file.parent.rmdir()
