"""Let a command take a group of options as one argument."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any

from torchmil.cli.starting import import_libraries


def with_groups(command: Callable[..., None], without: Collection[str] = ()) -> Callable[..., None]:
    """The command as Typer must see it: each dataclass among its arguments is spread into its fields.

    Args:
        without: the fields that mean nothing to this command. They are not offered, and keep their defaults.
    """
    parameters = list(inspect.signature(command).parameters.values())
    groups: dict[str, Any] = {
        each.name: each.annotation for each in parameters if is_dataclass(each.annotation)
    }
    for group in groups.values():  # the help lists the command's own options first
        parameters += inspect.signature(group).parameters.values()
    hidden = {*groups, *without}
    offered = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters if each.name not in hidden]

    @wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in fields(group) if f.name in values})
        import_libraries()
        command(**values)

    vars(run)["__signature__"] = inspect.Signature(offered)
    run.__annotations__ = {each.name: each.annotation for each in offered}
    return run
