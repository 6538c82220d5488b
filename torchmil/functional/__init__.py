"""Stateless tensor maths."""

from torchmil.functional.hausdorff import average_hausdorff
from torchmil.functional.kmeans import kmeans
from torchmil.functional.prototypes import prototype_distance, prototype_similarity
from torchmil.functional.wavelets import haar_dwt

__all__ = ["average_hausdorff", "haar_dwt", "kmeans", "prototype_distance", "prototype_similarity"]
