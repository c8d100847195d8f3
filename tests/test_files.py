import gzip
import math

import pytest

from robust_attention.errors import UserError
from robust_attention.files import atomic_write, read_json, read_text, write_json, write_text


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_text(tmp_path / "file", "old")
    with pytest.raises(OSError, match="full"), atomic_write(tmp_path / "file") as stream:
        stream.write(b"ne")
        raise OSError("full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("file", "old")]


def test_infinity_is_written_as_strict_json(tmp_path):
    write_json(tmp_path / "file", {"lam": math.inf})
    assert read_json(tmp_path / "file") == {"lam": "inf"}


def test_text_may_be_gzipped_but_not_cut_short(tmp_path):
    content = gzip.compress("\ufeffa\r\nb".encode())
    (tmp_path / "file.gz").write_bytes(content)
    assert read_text(tmp_path / "file.gz") == "a\nb"
    (tmp_path / "file.gz").write_bytes(content[:-6])
    with pytest.raises(UserError, match="cut short"):
        read_text(tmp_path / "file.gz")
