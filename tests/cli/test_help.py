import re

import pytest

from robust_attention.attention.registry import variant_class, variant_options
from robust_attention.runs.settings import spell
from robust_attention.version import group_choices
from tests.commands import CHECKOUT, run

EVERY_SUITE = f"suite=[{','.join(group_choices('suites'))}]"


@pytest.mark.parametrize(
    "command",
    [
        f"eval {EVERY_SUITE} logger=wandb",
        "train model=timm",
        "train task=ade20k suite=corruptions",
        *(f"train {group}={name}" for group in ("task", "attention") for name in group_choices(group)),
    ],
)
def test_help_explains_every_key(command):
    keys = run(*command.split(), "--help").partition("Keys:\n")[2].splitlines()
    assert len(keys) > 20
    assert [line for line in keys if not re.fullmatch(r" *\w+:|.*  # \S.*", line)] == []


def test_help_shows_the_options_of_plugins_and_suites():
    files = ",".join(str(CHECKOUT / "examples" / name) for name in ("gated.py", "faded.py", "majority.py"))
    printed = run("train", "--help", f"plugins=[{files}]", "task=majority")
    for line in (
        "attention.temperature: 1.0",
        "suites.faded.share: 1.0",
        "task=majority  # Name the",
        "train_size: 1024",
    ):
        assert line in printed
    assert re.search(r"pgd:\n +eps: 4/255 +# one budget", run("eval", "--help", "suite=pgd"))


@pytest.mark.parametrize("name", group_choices("attention"))
def test_help_shows_every_option_of_a_variant_with_its_default(name):
    printed = run("train", f"attention={name}", "--help")
    for key, default in (variant_options(variant_class(name)) | {"others": None}).items():
        assert re.search(rf"\n    {key}: {re.escape(spell(default))} +#", printed), key
