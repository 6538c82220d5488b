"""The files that are written for each input: its overlay, its mask and its outlines."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path

from torchmil.annotation import Annotation, overlay
from torchmil.colors import term_color
from torchmil.errors import InputError
from torchmil.io.atomic import write_bytes
from torchmil.io.images.masks import VALUES_FILE, encode_mask
from torchmil.io.images.pixels import encode
from torchmil.localization.mask_folder import is_own_export
from torchmil.report.file_names import overlay_names
from torchmil.report.writers import ScoreTable, as_text, text_file
from torchmil.sources import Source

_SUFFIXES = {"overlays": ".png", "masks": ".png", "outlines": ".geojson"}


class ImageFiles:
    """Where each kind of file goes for each input.

    Args:
        folders: for "overlays", "masks" and "outlines", a folder or None.
        side: the longer side of overlays, or None for each image's own size.
    """

    def __init__(self, source: Source, folders: Mapping[str, Path | None], side: int | None) -> None:
        self._folders = {kind: folder for kind, folder in folders.items() if folder}
        self._side = side
        self._paths: dict[str, dict[str, Path]] = {}
        taken = {Path(file).resolve() for file in source.files} if self._folders else set()
        for kind, folder in self._folders.items():
            if not source.has_places():
                raise InputError(
                    f"{source.where}: without coordinates, there are no {kind} to draw; use --instances"
                )
            paths = [folder / name for name in overlay_names(source.names, _SUFFIXES[kind])]
            self._paths[kind] = dict(zip(source.names, paths))
            if (mine := {path.resolve() for path in paths}) & taken:
                raise InputError(
                    f"{folder}: {kind} there would replace the images themselves or other outputs; "
                    "choose another folder"
                )
            taken |= mine

    def write(self, result: Annotation) -> list[InputError]:
        """Write one input's files, and return the errors of those that could not be."""
        contents: dict[str, Callable[[], bytes]] = {
            "overlays": lambda: encode(overlay(result, side=self._side), "PNG", compress_level=1),
            "masks": lambda: _mask(result),
            "outlines": lambda: json.dumps(result.outlines()).encode(),
        }
        errors = []
        for kind, paths in self._paths.items():
            try:
                content = contents[kind]()
                if kind == "outlines":
                    keep_corrections(paths[result.name])
                write_bytes(paths[result.name], content)
            except InputError as error:
                errors.append(error)
        return errors

    def write_values(self, terms: Sequence[str]) -> None:
        """Beside the masks goes the table of their values, so that ``evaluate`` can read them back."""
        if "masks" in self._folders:
            with text_file(self._folders["masks"] / VALUES_FILE) as file:
                table = ScoreTable(file, ["value", "term"], ())
                for value, term in enumerate(terms, 1):
                    table.add([value, as_text(term)])


def keep_corrections(path: Path) -> None:
    """Move outlines that somebody has edited out of the way of new ones."""
    if not path.is_file() or is_own_export(path):
        return
    names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    backup = next(name for name in names if not name.exists())
    path.rename(backup)
    warnings.warn(
        f"{path}: was edited, so it is kept as {backup.name}; "
        "write new outlines to another folder than your corrected ones",
        stacklevel=2,
    )


def _mask(result: Annotation) -> bytes:
    if result.slide_map is not None:
        result.slide_map.geometry.require_pixels(result.name, "masks")
    if result.mask is None:
        raise InputError(f"{result.name} is a bag of features, so it has no mask")
    return encode_mask(result.mask, [term_color(column) for column in range(len(result.scores))])
