"""One file for each kind of task, with its DataModule, its LightningModule and what its suites score."""

from robust_attention.tasks.base import Task, register_task, task_class, task_names
from robust_attention.tasks.classification import ImageClassification
from robust_attention.tasks.language import LanguageModelling
from robust_attention.tasks.segmentation import Segmentation
from robust_attention.tasks.text_classification import TextClassification
from robust_attention.training.datamodule import TaskDataModule
from robust_attention.training.module import TaskModule

__all__ = [
    "ImageClassification",
    "LanguageModelling",
    "Segmentation",
    "Task",
    "TaskDataModule",
    "TaskModule",
    "TextClassification",
    "register_task",
    "task_class",
    "task_names",
]
