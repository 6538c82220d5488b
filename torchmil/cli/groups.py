"""Let a command take a group of options as one argument."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any


def with_groups(command: Callable[..., None], without: Collection[str] = ()) -> Callable[..., None]:
    """The command as Typer must see it: each dataclass among its arguments is spread into its fields.

    Args:
        without: the fields that mean nothing to this command. They are not offered, and keep their defaults.
    """
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            parameters.append(parameter)
    offered = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters if each.name not in without]

    @wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in fields(group) if f.name in values})
        command(**values)

    vars(run)["__signature__"] = inspect.Signature(offered)
    run.__annotations__ = {each.name: each.annotation for each in offered}
    return run
