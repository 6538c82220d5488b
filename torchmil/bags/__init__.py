"""The data type between stages: bags of instances, where those lie, and how learners read them."""

from torchmil.bags.collation import collate
from torchmil.bags.packed import Bags, as_bags, bag_spans, packed_rows
from torchmil.bags.store import BagStore

__all__ = ["BagStore", "Bags", "as_bags", "bag_spans", "collate", "packed_rows"]
