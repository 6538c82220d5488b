"""Files as Leica's scanners write them."""

import numpy as np
import tifffile


def write_leica(path, pixels, corner, canvas, mpp):
    """An SCN file whose scanned ``pixels`` lie at ``corner`` on a larger canvas, both in pixels."""
    nanometres = round(1000 * mpp)

    def image(page, size, span, at):
        sides = f'sizeX="{size[0]}" sizeY="{size[1]}"'
        x, y, width, height = (nanometres * value for value in (*at, *span))
        return (
            f'<image name="{page}" uuid="{page}">'
            f'<pixels {sides}><dimension {sides} r="0" ifd="{page}"/></pixels>'
            f'<view sizeX="{width}" sizeY="{height}" offsetX="{x}" offsetY="{y}"/><scanSettings>'
            "<objectiveSettings><objective>20</objective></objectiveSettings>"
            "<illuminationSettings><illuminationSource>brightfield</illuminationSource>"
            "</illuminationSettings></scanSettings></image>"
        )

    size = pixels.shape[1::-1]
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{nanometres * canvas[0]}" sizeY="{nanometres * canvas[1]}">'
        f"{image(0, (64, 64), canvas, (0, 0))}{image(1, size, size, corner)}</collection></scn>"
    )
    common = {"tile": (64, 64), "compression": "zlib", "metadata": None}
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        file.write(np.full((64, 64, 3), 243, np.uint8), description=description, **common)
        file.write(pixels, resolution=(1e4 / mpp,) * 2, resolutionunit="CENTIMETER", **common)
