"""The kinds of answer that a model can give. Each is one file, and is listed here."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchmil.core.errors import InputError, check_choice
from torchmil.core.types import Grade
from torchmil.io.labels import Labels
from torchmil.tasks.base import Task
from torchmil.tasks.ordinal import Ordinal
from torchmil.tasks.outcome import Outcome, Scale
from torchmil.tasks.regression import Regression
from torchmil.tasks.survival import Survival
from torchmil.tasks.terms import Binary, Classes, OneVersusRest, Terms

__all__ = [
    "OFFERED",
    "OUTCOMES",
    "TASKS",
    "Classes",
    "Ordinal",
    "Outcome",
    "Scale",
    "Survival",
    "Task",
    "Terms",
]

OUTCOMES: dict[str, type[Outcome]] = {task.name: task for task in (Regression, Ordinal, Survival)}
# Those that a user may name. "auto" takes the last one that suits the labels.
OFFERED: dict[str, type[Task]] = {Terms.name: Terms, Classes.name: Classes, **OUTCOMES}
# Those that a model file may name.
TASKS = OFFERED | {task.name: task for task in (OneVersusRest, Binary)}


def choose_task(name: str, y: np.ndarray, images: Sequence[str] | None = None) -> Task:
    """The task of that name, checked against a matrix of labels. ``images`` name its rows in messages.

    >>> [choose_task("auto", np.array(y)).name for y in ([[1, 0], [0, 1]], [[1, 0], [0, 0]])]
    ['classes', 'terms']
    """
    check_choice("task", name, ("auto", *OFFERED))
    if name == "auto":
        return next(task() for task in reversed(OFFERED.values()) if task().suits(y))
    task = OFFERED[name]()
    task.check(y, images)
    return task


def as_outcome(y: Any, task: str, grades: Sequence[Grade] | None = None) -> Any:
    """For the task of an outcome, the values that a user gave as `Labels`. Anything else stays as it is."""
    if grades is not None and task != Ordinal.name:
        raise InputError(f'grades are for task="ordinal", and the task is {task!r}')
    return OUTCOMES[task].read(y, grades) if task in OUTCOMES and not isinstance(y, Labels) else y


def task_of_labels(name: str, labels: Labels) -> Task:
    """As `choose_task`. Labels that were read as an outcome bring their task with them."""
    if labels.task is None and name not in OUTCOMES:
        return choose_task(name, labels.matrix, labels.images)
    name = labels.task if labels.task and name == "auto" else name
    check_choice("task", name, OFFERED)
    task = OFFERED[name](np.array(labels.grades) if labels.grades else None)
    task.truth(labels, labels.terms)
    return task


def task_named(name: str, grades: Sequence[Grade] | None) -> Task:
    """The task that a model file names, with the ``grades`` of an ordinal outcome."""
    return TASKS[name](None if grades is None else np.array(grades))


def task_of_classes(classes: np.ndarray) -> Task:
    """The task that a 1-D ``y`` with these classes sets."""
    return Binary(classes) if len(classes) == 2 else Classes(classes)
