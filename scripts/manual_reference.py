"""A hook for MkDocs, which fills the manual's reference from the commands' help and from the docstrings."""

import inspect
import re
from importlib import import_module
from typing import Any

import griffe
import typer

from torchmil.cli.app import app

_MODULES = ("", ".functional", ".nn", ".io", ".inputs", ".evaluation", ".plot", ".report", ".demo")
# Where the methods that all learners share are defined, and the rest of an Annotator's.
_SHARED = ("torchmil.learners.common.base.Learner", "torchmil.annotator.model.Model")


class FencedExamples(griffe.Extension):
    """Shows a docstring's ``>>>`` examples as code, where Markdown would take them for quotations."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            text = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = text.replace("Example::", "For example:")


def commands() -> str:
    """A section with the help of each command."""
    root: Any = typer.main.get_command(app)
    sections = []
    for name, command in root.commands.items():
        with command.context_class(command, info_name=f"torchmil {name}", terminal_width=78) as context:
            sections.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```")
    return "\n\n".join(sections)


def python() -> str:
    """A section for each public module, with mkdocstrings' line for each of its classes and functions."""
    sections = []
    for suffix in _MODULES:
        module = import_module(f"torchmil{suffix}")
        found = [getattr(module, name) for name in module.__all__]
        described = [each for each in found if inspect.isclass(each) or inspect.isfunction(each)]
        sections += [
            f"## torchmil{suffix}",
            *(f"::: {each.__module__}.{each.__name__}" for each in described),
        ]
    sections += ["## Base classes", *(f"::: {name}" for name in _SHARED)]
    return "\n\n".join(sections)


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Put a generated section in the place of a page's mark, and of the words that follow the mark."""
    for generate in (commands, python):
        text, mark, _stand_in = markdown.partition(f"<!-- generated: {generate.__name__} -->")
        if mark:
            markdown = text + generate()
    return markdown
