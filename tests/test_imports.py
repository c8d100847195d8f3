import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("code", "absent", "printed"),
    [
        ("from robust_attention import load_model; print(load_model)", "lightning hydra wandb datasets", "load_model"),
        ("from robust_attention.ops import rpc_attention; print(rpc_attention)", "timm triton", "rpc_attention"),
        ("from robust_attention.cli import main; main('train', ['--help'])", "torch", "iterations: 4"),
    ],
)
def test_heavy_packages_are_needed_only_where_they_are_used(code, absent, printed):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); {code}"
    done = subprocess.run([sys.executable, "-c", blocked], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert printed in done.stdout
