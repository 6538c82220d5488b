"""From each earlier format's stored form to the next. Nothing else knows how those formats differed.

A step takes a file's record and tensors, and changes them in place. They were just read, so nothing shares
them. To change what is stored, raise `FORMAT_VERSION` and add a step.
"""

import json
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.layouts import RegionMap
from torchmil.core.types import Record

FORMAT_VERSION = 4
Tensors = dict[str, Tensor]

_EXTRA = "_extra_state"
_NEVER = -30.0  # the logit of a column that nothing may show


def migrate(record: Record, tensors: Tensors) -> None:
    """Bring a model, an extractor, a shard or a folder's manifest to the current format."""
    for step in _STEPS[record["format_version"] - 1 :]:
        step(record, tensors)


def _from_1(record: Record, tensors: Tensors) -> None:
    if record["kind"] == "annotator":
        record |= {"task": "terms", "top_k": None, "by_threshold": False, "origin": None}
    if record["kind"] == "shard" and record["image_sizes"]:
        sizes = enumerate(record["image_sizes"])
        areas = [RegionMap(tensors[f"regions.{i}"], tuple(size)).areas() for i, size in sizes]
        if list(map(len, areas)) == tensors["sizes"].tolist():
            tensors["areas"] = torch.cat(areas)
    for prefix, plain, buffers in _learners(tensors):
        classes = plain["classes_"]
        of_classes = "binary" if len(classes) == 2 else "one-versus-rest"
        plain["task_name_"] = "terms" if isinstance(classes[0], list) else of_classes
        buffers["frequencies_of_terms_"] = torch.ones_like(tensors[f"{prefix}fallback_"])
        if f"{prefix}cuts_" in tensors:  # MIBoosting
            buffers["prototypes_"] = tensors[f"{prefix}cuts_"].new_zeros(0, plain["n_features_in_"])
        if "pooling_" in plain:  # GPMIL
            plain["centred_"] = False
        for part in ("encoder", "pool"):  # of AttentionMIL
            _rename(tensors, f"{prefix}{part}_.", f"{prefix}network_.{part}.")
        if "kinds_" in plain:
            _add_base_rates(tensors, f"{prefix}calibrator_.")


def _add_base_rates(tensors: Tensors, prefix: str) -> None:
    """An ensemble's calibrator gets the further parameters, at the values with which they do nothing."""
    spread = tensors[f"{prefix}spread"]
    members, terms = len(spread), len(tensors[f"{prefix}term_offsets"])
    shapes = {
        "usual": (members, 1, terms),
        "base_rates": (terms,),
        "company": (terms, terms),
        "rarity_slopes": (members, 1, 1),
        "base_weight": (),
        "company_weight": (),
    }
    tensors |= {prefix + name: spread.new_zeros(shape) for name, shape in shapes.items()}


def _from_2(record: Record, tensors: Tensors) -> None:
    if record["kind"] == "shard":
        record["openings"] = [[None, {}] for _ in record.get("slides", ())]
    if record["kind"] == "annotator":
        record |= {"masks": None, "lesion": None, "patient_columns": None}
    if "regions.head" in tensors:  # the masks' classifier was a part of the model of regions
        weight, bias, context = (tensors.pop(f"regions.{name}") for name in ("head", "bias", "context"))
        lacking = 0, len(record["terms"]) + 1 - len(bias)  # the column for none
        state = {
            "weight": F.pad(weight, lacking),
            "bias": F.pad(bias, lacking, value=_NEVER),
            "context": context,
        }
        state |= {name: tensors[f"regions.{name}"].clone() for name in ("centre", "factor")}
        tensors |= {f"masks.classifier.{name}": values for name, values in state.items()}
        record["masks"] = {"zoom": 2, "weight": 0.0, "prior_power": 1.0, "width": 0}
    for _, plain, _ in _learners(tensors):
        if plain.get("summarized_"):  # SetKernelGP
            plain["by_cosines_"] = False


def _from_3(record: Record, tensors: Tensors) -> None:
    if record["kind"] == "manifest":
        record.setdefault("causes", {})
        record["paths"] = {}
    if record["kind"] in ("annotator", "extractor") and "segmenter" in (record["extractor"] or {}):
        record["extractor"] |= {"cut_revision": 1, "adapts_shapes": False}
    if record["kind"] == "annotator":
        defaults: Record = {"sensitivity": None, "covariates": [], "read_with": None, "label_columns": []}
        record |= defaults | record | {"vote": None}
        record["masks"] = record["masks"] and _mask_settings(record["masks"], tensors)
    if "regions.limit" in tensors:  # one limit served both a region and an image
        tensors["regions.region_limit"] = tensors["regions.limit"].clone()
        _rename(tensors, "regions.", "known.")
    for prefix, plain, buffers in _learners(tensors):
        plain.setdefault("history_", [])
        if f"{prefix}conformal_columns_" in tensors:  # each bag counted as a patient
            buffers["conformal_shares_"] = torch.ones_like(tensors[f"{prefix}conformal_"][:, 0])
        if f"{prefix}scale_.times" in tensors:  # the follow-up was not recorded, so it ends at the last event
            tensors[f"{prefix}scale_.follow_up"] = tensors[f"{prefix}scale_.times"][-1].clone()
    for prefix in [name.removesuffix("rivalry") for name in tensors if name.endswith("_.rivalry")]:
        if f"{prefix}company" not in tensors:  # a calibrator that never used these
            for name in ("rivalry", "term_log_slopes", "term_offsets"):
                del tensors[prefix + name]


def _mask_settings(stored: Record, tensors: Tensors) -> Record:
    """Its head was a convolutional network, whose weights become one flat module's."""
    for name in [name for name in tensors if name.startswith("masks.") and "masks.classifier." not in name]:
        flat = name.removeprefix("masks.").removeprefix("head.").replace(".", "/")
        tensors[f"masks.head.{flat}"] = tensors.pop(name)
    return {
        "zoom": stored.get("zoom", 1),
        "head_power": stored["weight"],
        "prior_power": stored.get("prior_power", 0.4),
        "blank": ["white"] if stored.get("glass_is_none") else [],
        "convolution_scale": stored["scale"] if stored["width"] else None,
    }


_STEPS: list[Callable[[Record, Tensors], None]] = [_from_1, _from_2, _from_3]


def _learners(tensors: Tensors) -> Iterator[tuple[str, Record, Tensors]]:
    """For each learner and member: its prefix, its plain state to change, and a dict for new buffers."""
    for prefix in [name.removesuffix(_EXTRA) for name in tensors if name.endswith(_EXTRA)]:
        extra = json.loads(tensors[prefix + _EXTRA].numpy().tobytes())
        buffers: Tensors = {}
        yield prefix, extra["plain"], buffers
        extra["buffers"] += list(buffers)
        tensors |= {prefix + name: values for name, values in buffers.items()}
        tensors[prefix + _EXTRA] = torch.frombuffer(bytearray(json.dumps(extra).encode()), dtype=torch.uint8)


def _rename(tensors: Tensors, old: str, new: str) -> None:
    for name in [name for name in tensors if name.startswith(old)]:
        tensors[new + name.removeprefix(old)] = tensors.pop(name)
