"""The kinds of answer that a model can give. Each is one file, and is listed here."""

from collections.abc import Sequence

import numpy as np

from torchmil.errors import check_choice
from torchmil.tasks.base import Task
from torchmil.tasks.classes import Binary, Classes, OneVersusRest
from torchmil.tasks.terms import Terms

# Those that a user may name. "auto" takes the last one that suits the labels.
OFFERED: dict[str, type[Task]] = {task.name: task for task in (Terms, Classes)}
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


def task_of_classes(classes: np.ndarray) -> Task:
    """The task that a 1-D ``y`` with these classes sets."""
    return Binary(classes) if len(classes) == 2 else Classes(classes)
