import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# A block's limit. Code for sm_80 is held to that of sm_86 and sm_89, which run the same kernels with less.
SHARED_MEMORY = {"80": 99 * 1024, "90": 227 * 1024}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "dtype", "widths", "capability"),
    [
        pytest.param(*case, capability, marks=() if capability in everyday else pytest.mark.long)
        for *case, everyday in [
            ("rpc", "bfloat16", "64", ("90",)),
            ("rpc", "bfloat16", "128", ()),
            ("rpc", "float16", "48", ()),
            ("rpc", "float32", "16", ()),
            ("resident", "bfloat16", "64", ()),
            ("fourier", "bfloat16", "64", ("90",)),
            ("fourier", "float32", "18", ()),
        ]
        for capability in ("80", "90")
    ],
)
def test_every_launch_compiles_and_fits_shared_memory(operator, capability, dtype, widths):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        Path(__file__).with_name("compile_kernels.py"),
        operator,
        capability,
        dtype,
        *widths.split(),
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    launches = json.loads(done.stdout)
    assert launches
    assert all(
        launch["registers"] > 0 and launch["shared_bytes"] <= SHARED_MEMORY[capability] for launch in launches
    ), launches
