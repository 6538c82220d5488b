"""The files that are written for each input: its overlay, its mask and its outlines."""

import io
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torchmil.annotation import Annotation, overlay
from torchmil.colors import term_color
from torchmil.errors import InputError
from torchmil.io.atomic import write_bytes
from torchmil.io.images.masks import VALUES_FILE, encode_mask
from torchmil.io.images.pixels import encode
from torchmil.io.own_files import back_up, check_own, is_foreign, write_own
from torchmil.report.file_names import overlay_names
from torchmil.report.writers import ScoreTable, as_text
from torchmil.sources import Inputs

_SUFFIXES = {"overlays": ".png", "masks": ".png", "outlines": ".geojson"}


class ImageFiles:
    """Where each kind of file goes for each input.

    Args:
        folders: for "overlays", "masks" and "outlines", a folder or None.
        side: the longer side of overlays, or None for each image's own size.

    Attributes:
        paths: all the files that it will write.
    """

    def __init__(
        self, inputs: Inputs, folders: Mapping[str, Path | None], side: int | None, terms: Sequence[str]
    ) -> None:
        self._folders = {kind: folder for kind, folder in folders.items() if folder}
        self._side = side
        self._paths: dict[str, dict[str, Path]] = {}
        taken = {Path(file).resolve() for file in inputs.files} if self._folders else set()
        for kind, folder in self._folders.items():
            if not inputs.has_places():
                raise InputError(
                    f"{inputs.where}: without coordinates, there are no {kind} to draw; use `instances`"
                )
            paths = [folder / name for name in overlay_names(inputs.names, _SUFFIXES[kind])]
            self._paths[kind] = dict(zip(inputs.names, paths))
            if (mine := {path.resolve() for path in paths}) & taken:
                raise InputError(
                    f"{folder}: {kind} there would replace the images themselves or other outputs; "
                    "choose another folder"
                )
            taken |= mine
        self.paths = [path for each in self._paths.values() for path in each.values()]
        check_own(self.paths)
        self._values = _values_table(terms)
        self._values_file = self._folders["masks"] / VALUES_FILE if "masks" in self._folders else None
        if self._values_file is not None:
            self.paths.append(self._values_file)
            if self._replaces_other_values() and any(map(is_foreign, self._folders["masks"].rglob("*.png"))):
                check_own([self._values_file])  # it explains those masks

    def _replaces_other_values(self) -> bool:
        path = self._values_file
        return path is not None and path.is_file() and path.read_bytes() != self._values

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
                write_own(paths[result.name], contents[kind]())
            except InputError as error:
                errors.append(error)
        return errors

    def write_values(self) -> None:
        """Beside the masks goes the table of their values, so that ``evaluate`` can read them back."""
        if (path := self._values_file) is None:
            return
        if self._replaces_other_values():
            warnings.warn(f"{path}: named other terms, and is kept as {back_up(path).name}", stacklevel=2)
        write_bytes(path, self._values)


def _values_table(terms: Sequence[str]) -> bytes:
    text = io.StringIO()
    table = ScoreTable(text, ["value", "term"], ())
    for value, term in enumerate(terms, 1):
        table.add([value, as_text(term)])
    return text.getvalue().encode(errors="backslashreplace")


def _mask(result: Annotation) -> bytes:
    if result.slide_map is not None:
        result.slide_map.geometry.require_pixels(result.name, "masks")
    if result.mask is None:
        raise InputError(f"{result.name} is a bag of features, so it has no mask")
    return encode_mask(result.mask, [term_color(column) for column in range(len(result.scores))])
