"""A run's own logs of its curves, scores and pictures. Each step stands once, however often the run resumes."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger
from PIL import Image

from robust_attention.files import naming_write_errors, write_text
from robust_attention.runs.records import Record
from robust_attention.runs.titles import score_title


class RunLog(Logger):
    """Writes nothing, as every rank but the first does."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def name(self) -> str:
        return "logs"

    @property
    def version(self) -> int:
        return 0

    @property
    def log_dir(self) -> str:
        return str(self.folder / self.name / f"version_{self.version}")

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        pass

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        pass

    def resume_from(self, step: int) -> None:
        """Forget what an earlier start logged after its last save."""

    def log_scores(self, records: Sequence[Record]) -> None:
        pass

    def close(self, failed: bool) -> None:
        pass

    def pictures(self, records: Sequence[Record]) -> dict[str, Path]:
        return {
            f"{score_title(record)}/{name}": self.folder / cell["picture"]
            for record in records
            for name, cell in record["cells"].items()
            if "picture" in cell and not cell.get("reference") and (self.folder / cell["picture"]).is_file()
        }


class CsvLog(RunLog):
    """One row for each step. Rows are appended; the file is rewritten only when its columns or old rows change."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._file = Path(self.log_dir) / "metrics.csv"
        self._columns: list[str] = []
        self._last: dict[str, Any] = {}
        self._last_offset = 0

    def resume_from(self, step: int) -> None:
        # A folder may also hold a `version_<n>` for each start, which become one.
        files = sorted(self.folder.glob("logs/version_*/metrics.csv"), key=lambda file: (len(str(file)), file))
        rows: dict[int, dict[str, Any]] = {}
        for row in (row for file in files for row in _read_rows(file) if int(row["step"]) <= step):
            rows.setdefault(int(row["step"]), {}).update(row)
        if files:
            self._rewrite([rows[at] for at in sorted(rows)])
        for file in set(files) - {self._file}:
            file.unlink()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        same_step = str(self._last.get("step")) == str(step)
        row = (self._last if same_step else {}) | {"step": step, **metrics}
        if row.keys() - set(self._columns) or not self._file.is_file():
            earlier = _read_rows(self._file) if self._file.is_file() else []
            self._rewrite([*(one for one in earlier if one["step"] != str(step)), row])
            return
        with naming_write_errors(self._file), self._file.open("r+b") as stream:
            self._last, self._last_offset = row, stream.seek(self._last_offset) if same_step else stream.seek(0, 2)
            stream.write(self._lines([row]).encode())
            stream.truncate()

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._columns = list(dict.fromkeys(["step", *(name for row in rows for name in row)]))
        before_last = self._lines([dict(zip(self._columns, self._columns, strict=True)), *rows[:-1]])
        write_text(self._file, before_last + self._lines(rows[-1:]))
        self._last, self._last_offset = rows[-1] if rows else {}, len(before_last.encode())

    def _lines(self, rows: list[dict[str, Any]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()


def _read_rows(file: Path) -> list[dict[str, str]]:
    """A killed job may have left half a line at the end."""
    whole_lines = file.read_text(encoding="utf-8-sig", errors="replace").rpartition("\n")[0]
    rows = csv.DictReader(io.StringIO(whole_lines))
    return [
        {name: value for name, value in row.items() if name and value}
        for row in rows
        if (row.get("step") or "").isdecimal()
    ]


class TensorBoardLog(CsvLog):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._writer: Any = None
        self._first_step: int | None = None

    @property
    def experiment(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        if self._writer is None:
            # TensorBoard then hides the earlier files' events from that step on.
            self._writer = SummaryWriter(self.log_dir, purge_step=self._first_step)
        return self._writer

    def resume_from(self, step: int) -> None:
        super().resume_from(step)
        self._first_step = step + 1

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        repeated = set(self._last) if str(self._last.get("step")) == str(step) else set()
        super().log_metrics(metrics, step)
        for name in metrics.keys() - repeated:
            self.experiment.add_scalar(name, metrics[name], step)
        self.experiment.flush()

    def log_scores(self, records: Sequence[Record]) -> None:
        step = records[0]["weights"].get("step", 0)
        for record in records:
            for name, value in record["metrics"].items():
                self.experiment.add_scalar(f"{score_title(record)}/{name}", value, step)
        for title, file in self.pictures(records).items():
            self.experiment.add_image(title, np.array(Image.open(file)), step, dataformats="HWC")

    def close(self, failed: bool) -> None:
        if self._writer is not None:
            self._writer.close()
