import re
from dataclasses import asdict, fields

import hydra
import pytest
from omegaconf import OmegaConf

from robust_attention import CONFIG_DIR
from robust_attention.attention import AttentionPlan
from robust_attention.data.images.augmentation import Augmentation
from robust_attention.jobs.config import TrainConfig
from robust_attention.jobs.suites import suite_options
from robust_attention.models.vit import ViTConfig
from robust_attention.robustness.suites import suite_class, suite_names
from robust_attention.runs.settings import canonical
from robust_attention.tasks import task_class
from robust_attention.training.optimizer import OptimizerConfig
from robust_attention.version import group_choices, read_shipped_config
from tests.hf_models import saved


def build_task(config):
    return task_class(config["task"])(TrainConfig.from_dict(config).task_config)


def compose(*overrides):
    """With plain Hydra, as a user's own program would."""
    with hydra.initialize_config_dir(CONFIG_DIR, version_base="1.3"):
        return OmegaConf.to_container(hydra.compose("train", list(overrides)), resolve=True)


@pytest.mark.parametrize(
    "choice",
    [
        f"{group}={name}"
        for group in ("task", "attention", "model", "data", "augment", "optim", "experiment", "debug")
        for name in group_choices(group)
    ],
)
def test_every_shipped_config_makes_a_task(choice):
    homes = {"=lm": "wikitext103", "wikitext": "wikitext103", "ade20k": "ade20k", "augment=segmenter": "ade20k"}
    task = [f"task={task}" for word, task in homes.items() if word in choice and "task=" not in choice]
    name = ["model.name=resnet10t"] if choice == "model=timm" else []
    if choice == "model=hf" or re.search("text_classification|finetune|sst|imdb", choice):
        task, name = ["task=text_classification"] * ("task=" not in choice), [f"model.source={saved('bert', 'bert')}"]
    assert build_task(compose(*task, choice, *name, "init_from=null")).name in group_choices("task")


def test_imagenet_defaults_to_the_whole_deit_recipe():
    config = compose("task=imagenet")
    recipe = build_task(config)
    defaults = ViTConfig(), Augmentation(), OptimizerConfig().resolved()
    for found, expected in zip((recipe.shape, recipe.augmentation, recipe.optimiser), defaults, strict=True):
        assert canonical(asdict(found)) == canonical(asdict(expected))
    assert (config["batch_size"], config["trainer"]["max_epochs"], recipe.optimiser.peak_rate(1024)) == (
        1024,
        300,
        1e-3,
    )


@pytest.mark.parametrize(
    "name", [name for name in group_choices("experiment") if name.startswith(("imagenet_rpc", "imagenet_sym"))]
)
def test_published_experiments_start_as_the_authors_models_do(name):
    assert compose(f"experiment={name}")["model"]["init"] == "torch"


@pytest.mark.parametrize("name", group_choices("attention"))
def test_a_variants_file_has_the_defaults_of_its_class(name):
    options, defaults = read_shipped_config(f"attention/{name}.yaml"), AttentionPlan(12, name).settings()
    assert AttentionPlan(12, **options).settings() == defaults


@pytest.mark.parametrize("task", group_choices("task"))
def test_each_suite_has_one_config_with_exactly_its_options(task):
    assert group_choices("suites") == suite_names()
    for name in suite_names(task):
        assert suite_options(name, task).keys() == {field.name for field in fields(suite_class(name, task))}
