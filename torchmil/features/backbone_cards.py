"""What the model cards of pathology backbones say, and their ``config.json`` files leave out."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open


class Card(NamedTuple):
    """How to build a timm model, and how to use it.

    Attributes:
        architecture: tells a renamed folder's model, together with its weights. None if that is not enough.
        arguments: for the constructor, with layers by name so that a model file can hold them.
        settings: for the `Backbone`.
    """

    architecture: str | None
    arguments: dict[str, Any]
    settings: dict[str, Any]


_GATED = {"mlp_layer": "SwiGLUPacked", "act_layer": "SiLU"}
_SCALED = {"init_values": 1e-5}
_UNI2 = {
    "img_size": 224,
    "patch_size": 14,
    "depth": 24,
    "num_heads": 24,
    "embed_dim": 1536,
    "mlp_ratio": 2.66667 * 2,
    "no_embed_class": True,
    "reg_tokens": 8,
    "dynamic_img_size": True,
}
_BOTH = {"pooling": "class+mean"}
_OPTIMUS = {"mean": [0.707223, 0.578729, 0.703617], "std": [0.211883, 0.230117, 0.177517]}

CARDS = {
    "mahmoodlab/uni": Card("vit_large_patch16_224", _SCALED | {"dynamic_img_size": True}, {}),
    "mahmoodlab/uni2-h": Card("vit_giant_patch14_224", _UNI2 | _SCALED | _GATED, {}),
    "paige-ai/virchow": Card("vit_huge_patch14_224", _GATED, _BOTH),
    "paige-ai/virchow2": Card("vit_huge_patch14_224", _GATED, _BOTH),
    "bioptimus/h0-mini": Card("vit_base_patch14_reg4_dinov2", _GATED, _BOTH),
    "bioptimus/h-optimus-0": Card(None, _SCALED, _OPTIMUS),
    "bioptimus/h-optimus-1": Card(None, _SCALED, _OPTIMUS),
    "prov-gigapath/prov-gigapath": Card(None, {}, {"crop": 224 / 256, "interpolation": "bicubic"}),
}
NO_CARD = Card(None, {}, {})


def hub_card(repository: str) -> Card:
    """The card of "owner/name" or "owner/name@revision"."""
    return CARDS.get(repository.partition("@")[0].lower(), NO_CARD)


def folder_card(folder: Path, architecture: str) -> Card:
    """The card that a folder's name or architecture points to, if the weights are of that build."""
    path = folder.resolve()
    cached = path.parent.name == "snapshots"  # models--OWNER--NAME/snapshots/REVISION
    name = _letters(path.parent.parent.name.rpartition("--")[2] if cached else path.name)
    cards = [card for key, card in CARDS.items() if name in (_letters(key), _letters(key.partition("/")[2]))]
    cards += [card for card in CARDS.values() if card.architecture == architecture]
    shapes = _weight_shapes(folder) if cards else {}
    if "blocks.0.ls1.gamma" not in shapes or "blocks.0.mlp.fc1.weight" not in shapes:
        return NO_CARD
    gated = shapes["blocks.0.mlp.fc1.weight"][0] == 2 * shapes["blocks.0.mlp.fc2.weight"][1]
    return next((card for card in cards if gated or "mlp_layer" not in card.arguments), NO_CARD)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _weight_shapes(folder: Path) -> Mapping[str, Any]:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    for path in sorted([*folder.glob("*.bin"), *folder.glob("*.pth")]):
        state = torch.load(path, map_location="meta", weights_only=True)
        return {key: getattr(value, "shape", ()) for key, value in state.items()}
    return {}
