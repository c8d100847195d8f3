"""Kaggle's ImageNet, whose validation images lie in one folder and have their labels in a CSV file."""

import csv
from pathlib import Path

from robust_attention.errors import UserError, first_line
from robust_attention.files import read_text

_COLUMNS = ("imageid", "predictionstring")


def find_labels(flat_folder: Path) -> Path | None:
    """The CSV file lies beside `ILSVRC/`, four levels up, or anywhere between."""
    for folder in flat_folder.absolute().parents[:4]:
        for name in ("LOC_val_solution.csv", "LOC_val_solution.csv.gz"):
            if (folder / name).is_file():
                return folder / name
    return None


def read_labels(file: Path) -> dict[str, str]:
    """Each image's WordNet id: the first word of its `PredictionString`."""
    lines = read_text(file).splitlines()
    start = next((n for n, line in enumerate(lines) if all(c in line.lower() for c in _COLUMNS)), None)
    if start is None:
        raise UserError(f"{file} has no columns ImageId and PredictionString; use Kaggle's file.")
    rows = csv.reader(lines[start:], delimiter=max(",;\t|", key=lines[start].count), skipinitialspace=True)
    labels: dict[str, str] = {}
    try:
        header = [cell.strip().lower() for cell in next(rows)]
        columns = [header.index(name) for name in _COLUMNS]
        for row in rows:
            image, words = (row[column].strip() if column < len(row) else "" for column in columns)
            where = f"Line {start + rows.line_num} of {file}"
            if bool(image) != bool(words):
                raise UserError(f"{where} lacks its image or its label; mend or remove it.")
            if image and labels.setdefault(Path(image).stem, words.split()[0]) != words.split()[0]:
                raise UserError(f"{where} gives {image} a second class; keep one.")
    except UserError:
        raise
    except (csv.Error, ValueError) as error:
        raise UserError(f"{file} cannot be read as CSV ({first_line(error)}); use Kaggle's file.") from error
    return labels
