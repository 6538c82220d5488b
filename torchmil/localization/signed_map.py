"""Which regions of an image raise an outcome, and which lower it."""

import numpy as np

from torchmil.localization.picture_map import PictureMap


class SignedMap(PictureMap):
    """Each pixel has its region's score. The mask marks those above a half, which raise the answer."""

    def term_map(self, column: int, height: int, width: int) -> np.ndarray:
        return self.region_scores[self.layout.at(height, width), column]

    def mask(self, height: int, width: int) -> np.ndarray:
        raises = (self.term_map(0, height, width) > 0.5) & bool(self.earned)
        return raises.astype(np.int16) - 1
