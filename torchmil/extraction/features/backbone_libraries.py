"""Fetch a network from timm, transformers or torchvision, and build it again from its settings.

Settings identify extracted bags, so a further one must not change those that need none: "shape", "relu",
"pooling", "projection" and "crop" are present only for the networks that need them.
"""

import json
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import nn

from torchmil.core.errors import InputError, import_extra, listing
from torchmil.core.types import Record

# What the model cards of pathology backbones say, and their ``config.json`` files leave out.


class Card(NamedTuple):
    """How to build a timm model, and how to use it.

    Attributes:
        architecture: tells a renamed folder's model, together with its weights. None if that is not enough.
        arguments: for the constructor, with layers by name so that a model file can hold them.
        settings: for the `Backbone`.
    """

    architecture: str | None
    arguments: Record
    settings: Record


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


# A transformers model whose card, and not an image processor, says how to feed it and pool it.
_MIDNIGHT = {"size": {"shortest_edge": 224}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _is_midnight(name: str) -> bool:
    """Whether a repository or a folder is named like kaiko-ai/midnight."""
    own = _folder_name(Path(name)) if Path(name).is_dir() else _letters(name.partition("@")[0])
    return own.removesuffix("12k") in ("midnight", "kaikoaimidnight")


def hub_card(repository: str) -> Card:
    """The card of "owner/name" or "owner/name@revision"."""
    return CARDS.get(repository.partition("@")[0].lower(), NO_CARD)


def folder_card(folder: Path, architecture: str) -> Card:
    """The card that a folder's name or architecture points to, if the weights are of that build."""
    name = _folder_name(folder)
    cards = [card for key, card in CARDS.items() if name in (_letters(key), _letters(key.partition("/")[2]))]
    cards += [card for card in CARDS.values() if card.architecture == architecture]
    shapes = _weight_shapes(folder) if cards else {}
    if "blocks.0.ls1.gamma" not in shapes or "blocks.0.mlp.fc1.weight" not in shapes:
        return NO_CARD
    gated = shapes["blocks.0.mlp.fc1.weight"][0] == 2 * shapes["blocks.0.mlp.fc2.weight"][1]
    return next((card for card in cards if gated or "mlp_layer" not in card.arguments), NO_CARD)


def _folder_name(folder: Path) -> str:
    path = folder.resolve()
    cached = path.parent.name == "snapshots"  # models--OWNER--NAME/snapshots/REVISION
    return _letters(path.parent.parent.name.rpartition("--")[2] if cached else path.name)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _weight_shapes(folder: Path) -> Record:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    for path in sorted([*folder.glob("*.bin"), *folder.glob("*.pth")]):
        state = torch.load(path, map_location="meta", weights_only=True)
        return {key: getattr(value, "shape", ()) for key, value in state.items()}
    return {}


Settings = Record

_IDLE_WEIGHTS = (
    r"pooler\.|mask_token|num_batches_tracked|position_ids|position_index"  # no feature depends on them
)


def fetch_network(library: str, name: str) -> tuple[nn.Module, Settings]:
    """A network with its weights, and the settings that say how to build and feed it."""
    if library == "hf" and _is_timm(name):
        library = "timm"
    network, settings = {"timm": _timm, "hf": _hf, "torchvision": _torchvision}[library](name)
    return network, {"library": library, **settings}


def _is_timm(name: str) -> bool:
    return name.partition("@")[0].lower() in CARDS or (name.startswith("timm/") and not Path(name).is_dir())


def build_network(settings: Settings) -> nn.Module:
    """The architecture alone, from the library's own table of models."""
    architecture = settings["architecture"]
    if settings["library"] == "timm":
        timm = import_extra("timm", "backbones", "this model's backbone")
        if ":" in architecture or not timm.is_model(architecture):
            raise InputError(f"the installed timm has no architecture {architecture!r}")
        # timm sizes a network by its weights' configuration, which need not be the architecture's default.
        shape = settings.get("shape", [settings["size"]] * 2)
        return timm.create_model(
            architecture,
            num_classes=0,
            pretrained_cfg_overlay={"input_size": (3, *shape), "fixed_input_size": settings["fixed"]},
            **_with_layers(timm, settings["arguments"]),
        )
    if settings["library"] == "hf":
        transformers = import_extra("transformers", "backbones", "this model's backbone")
        config = transformers.AutoConfig.for_model(**_inert(architecture))
        network = transformers.AutoModel.from_config(config, trust_remote_code=False)
        network = getattr(network, "vision_model", network)  # some releases wrap CLIP's
        if "projection" in settings:
            network.visual_projection = nn.Linear(config.hidden_size, settings["projection"], bias=False)
        return network
    from torchvision.models import get_model

    quiet = {"init_weights": False} if architecture in ("googlenet", "inception_v3") else {}
    return _torchvision_body(get_model(architecture, weights=None, **quiet))


def _preprocessing(mean: Any, std: Any, size: int, bicubic: bool, stride: int, fixed: bool) -> Settings:
    return {
        "mean": [float(value) for value in mean],
        "std": [float(value) for value in std],
        "size": int(size),
        "interpolation": "bicubic" if bicubic else "bilinear",
        "stride": int(stride),
        "fixed": bool(fixed),
    }


def _timm(name: str) -> tuple[nn.Module, Settings]:
    timm = import_extra("timm", "backbones", f"the backbone timm:{name}")
    name = name.removeprefix("local-dir:")
    card, given = NO_CARD, Record()
    if Path(name).is_dir():
        saved = json.loads((Path(name) / "config.json").read_text(encoding="utf-8"))
        card, given = folder_card(Path(name), saved["architecture"]), saved.get("model_args") or {}
        name = f"local-dir:{name}"
    elif "/" in name:
        repository = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
        card, given = hub_card(repository), timm.models.load_model_config_from_hf(repository)[2]
        name = f"hf-hub:{repository}"
    arguments = {key: value for key, value in (card.arguments | given).items() if key != "num_classes"}
    network = timm.create_model(name, pretrained=True, num_classes=0, **_with_layers(timm, arguments))
    config, data = network.pretrained_cfg, timm.data.resolve_model_data_config(network)
    patch = getattr(getattr(network, "patch_embed", None), "patch_size", 32)
    height, width = data["input_size"][-2:]
    fixed = config.get("fixed_input_size", False)
    return network, {
        "architecture": config["architecture"],
        "arguments": arguments,
        **_preprocessing(
            data["mean"],
            data["std"],
            width,
            data["interpolation"] == "bicubic",
            patch if isinstance(patch, int) else patch[0],
            fixed,
        ),
        **({"shape": [height, width]} if fixed and height != width else {}),
        **card.settings,
    }


def _with_layers(timm: Any, arguments: Settings) -> Settings:
    """Constructor arguments, with the few layers that may be given by name in place."""
    layers = {"SwiGLUPacked": timm.layers.SwiGLUPacked, "SiLU": nn.SiLU}
    return {
        key: layers.get(value, value) if key.endswith("_layer") and isinstance(value, str) else value
        for key, value in arguments.items()
    }


def _hf(name: str) -> tuple[nn.Module, Settings]:
    transformers = import_extra("transformers", "backbones", f"the backbone hf:{name}")
    network, loading = transformers.AutoModel.from_pretrained(
        name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
    )
    _check_weights(name, network, loading)
    projection = getattr(network, "visual_projection", None)
    network = getattr(network, "vision_model", network)  # CLIP and its kin
    pooling: Settings = {}
    if isinstance(projection, nn.Linear) and projection.bias is None:
        network.visual_projection = projection
        pooling = {"projection": projection.out_features}
    if _is_midnight(name) and network.config.model_type == "dinov2":
        processor: Record = _MIDNIGHT
        pooling = _BOTH
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    if "max_num_patches" in processor:
        raise InputError(
            f"the backbone hf:{name} takes packed patches (NaFlex), which is not supported; "
            "use a variant of it with a fixed resolution"
        )
    sizes = dict(processor["crop_size"] if processor.get("do_center_crop") else processor["size"])
    config, normalise = network.config, processor.get("do_normalize", True)
    patches = hasattr(config, "patch_size") and not hasattr(config, "depths")
    fixed = (patches or hasattr(config, "window_size")) and not config.model_type.startswith("dino")
    size = sizes.get("shortest_edge") or sizes["height"]
    return network, {
        "architecture": _inert(json.loads(config.to_json_string(use_diff=False))),
        **_preprocessing(
            processor["image_mean"] if normalise else (0, 0, 0),
            processor["image_std"] if normalise else (1, 1, 1),
            size,
            processor.get("resample") == 3,
            config.patch_size if patches else 32,
            fixed,
        ),
        **({"shape": [size, sizes["width"]]} if fixed and (sizes.get("width") or size) != size else {}),
        **pooling,
    }


def _check_weights(name: str, network: nn.Module, loading: Record) -> None:
    """Refuse a network that is not the one that its weights were trained in. Heads may come and go."""
    prefix = f"{network.base_model_prefix}."
    body = {part for part, _ in network.named_children()} - {"pooler"}
    unused = [key for key in loading["unexpected_keys"] if key.removeprefix(prefix).split(".")[0] in body]
    for keys, fault in ((unused, "has no place for"), (loading["missing_keys"], "lacks")):
        if keys := sorted(key for key in keys if not re.search(_IDLE_WEIGHTS, key)):
            raise InputError(
                f"the backbone hf:{name} would give other features than its authors': transformers' "
                f"{type(network).__name__} {fault} the weights {listing(keys, 3)}. Build the network as its "
                "model card says, and pass it to Annotator(features=)"
            )


def _inert(config: Settings) -> Settings:
    """A transformers configuration without the entries that name code to import or fetch, or a local path."""
    barred = (
        "auto_map",
        "implementation",
        "backbone",
        "quantization",
        "name_or_path",
        "2id",
        "id2",
        "version",
    )
    return {
        key: _inert(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not any(word in key for word in barred)
    }


def _torchvision(name: str) -> tuple[nn.Module, Settings]:
    from torchvision.models import get_model, get_model_weights

    weights = get_model_weights(name)["DEFAULT"]
    transform, model = weights.transforms(), get_model(name, weights=weights)
    # Inception and GoogLeNet undo ImageNet's normalisation in their forward pass, and go to -1..1.
    signed = getattr(model, "transform_input", False)
    return _torchvision_body(model), {
        "architecture": name,
        **_preprocessing(
            (0.5, 0.5, 0.5) if signed else transform.mean,
            (0.5, 0.5, 0.5) if signed else transform.std,
            transform.crop_size[0],
            transform.interpolation.value == "bicubic",
            getattr(model, "patch_size", 32),
            hasattr(model, "class_token") or name.startswith("maxvit"),
        ),
        **({"relu": True} if name.startswith("densenet") else {}),  # a function there, and not a layer
    }


def _torchvision_body(model: nn.Module) -> nn.Module:
    """Everything before the final pooling."""
    if hasattr(model, "class_token"):
        return model
    heads = ("avgpool", "classifier", "fc", "head")
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for name, child in model.named_children():
        if name in heads:
            return nn.Sequential(layers)
        if isinstance(child, nn.ModuleList):
            child = nn.Sequential(*child)
        if not name.lower().startswith("aux"):
            layers[name] = child
    raise InputError(f"{type(model).__name__} is not an image classifier; pass a module that returns a map")
