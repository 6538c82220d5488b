"""Convert a scanner's colours to sRGB, by the ICC profile in its file."""

import io
import warnings
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageCms

from torchmil.errors import InputError, one_line

_PROBE = np.array([[(240, 240, 240), (230, 150, 200), (105, 60, 145), (130, 85, 50)]], np.uint8)
_SAME = 2  # of 255: a profile that moves none of those colours further is as good as sRGB

Conversion = Callable[[np.ndarray], np.ndarray]


def colour_conversion(profile: bytes | None, srgb: bool | None) -> Conversion | None:
    """What to apply to ``(h, w, 3)`` uint8 pixels, or None if they stay as they are.

    With ``srgb`` at None, nobody has chosen, so a profile that would change the colours gets a warning.
    """
    if profile is None or srgb is False:
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), "RGB", "RGB")
    except (OSError, ImageCms.PyCMSError) as error:
        if srgb:
            raise InputError(f"its colour profile is unusable ({one_line(error)}); omit `srgb`") from error
        return None

    def convert(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(transform.apply(Image.fromarray(pixels)))

    if srgb:
        return convert
    if np.abs(convert(_PROBE).astype(int) - _PROBE).max() > _SAME:
        name = ImageCms.getProfileDescription(source).strip()
        warnings.warn(
            f"a slide has the colour profile {name!r}, which is not applied, so its colours differ from "
            "other scanners'; give `srgb=True` to apply it, or `srgb=False` to confirm",
            stacklevel=1,
        )
    return None
