"""`doctor` finds nothing wrong with a GPU on which the other parts pass."""

import pytest

from tests.commands import REHEARSAL, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("part", ["system", "kernels", "steps"])
def test_no_check_fails(part):
    lines = run("doctor", part).splitlines()
    assert not [line for line in lines if "FAILED" in line]
    assert REHEARSAL or any(line.split()[:1] == ["ok"] for line in lines)
