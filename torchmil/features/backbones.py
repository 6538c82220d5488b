"""Pretrained networks as feature maps: timm, Hugging Face transformers and torchvision."""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.errors import InputError, import_extra, one_line
from torchmil.runtime import constant, seeded

LIBRARIES = ("timm", "hf", "torchvision")
Settings = dict[str, Any]


class Backbone(nn.Module):
    """A frozen network with its own preprocessing: ``(B, 3, H, W)`` in 0..1 to ``(B, C, h, w)``.

    The image is resized so that its shorter side is the network's input size, and is never cropped,
    since every region needs features. ``settings`` rebuild the architecture without a download.
    """

    def __init__(self, network: nn.Module, settings: Settings) -> None:
        super().__init__()
        self.network: Any = network.requires_grad_(False).eval()
        self.settings = settings

    @classmethod
    def fetch(cls, spec: str) -> "Backbone":
        """Load "timm:NAME", "hf:NAME", "torchvision:NAME" or a local folder, with its weights."""
        library, _, name = spec.partition(":")
        try:
            if library not in LIBRARIES:
                config = json.loads((Path(spec) / "config.json").read_text(encoding="utf-8"))
                library, name = "timm" if "architecture" in config else "hf", spec
            with seeded(0):
                network, settings = {"timm": _timm, "hf": _hf, "torchvision": _torchvision}[library](name)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot load the backbone {spec!r}: {one_line(error)}") from error
        label = Path(name).resolve().name if Path(name).is_dir() else name
        return cls(network, {"name": f"{library}:{label}", "library": library, **settings})

    @classmethod
    def rebuild(cls, settings: Settings) -> "Backbone":
        """The architecture alone, from the library's own table of models, for weights from a model file."""
        architecture = settings["architecture"]
        with seeded(0):
            if settings["library"] == "timm":
                timm = import_extra("timm", "backbones", "this model's backbone")
                if ":" in architecture or not timm.is_model(architecture):
                    raise InputError(f"the installed timm has no architecture {architecture!r}")
                network = timm.create_model(architecture, num_classes=0, **settings["arguments"])
            elif settings["library"] == "hf":
                transformers = import_extra("transformers", "backbones", "this model's backbone")
                config = transformers.AutoConfig.for_model(**_inert(architecture))
                network = transformers.AutoModel.from_config(config, trust_remote_code=False)
            else:
                from torchvision.models import get_model

                network = _torchvision_body(get_model(architecture, weights=None))
        return cls(network, settings)

    def train(self, mode: bool = True) -> "Backbone":
        """A frozen network stays in evaluation mode, so that no image affects another's features."""
        return super().train(mode and any(p.requires_grad for p in self.parameters()))

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        size, stride = self.settings["size"], self.settings["stride"]
        if self.settings["fixed"]:
            return size, size
        rows, columns = (min(3.0, side / min(height, width)) * size / stride for side in (height, width))
        return max(1, round(rows)) * stride, max(1, round(columns)) * stride

    def forward(self, images: Tensor) -> Tensor:
        height, width = self.input_size(images.shape[-2], images.shape[-1])
        x = F.interpolate(images, (height, width), mode=self.settings["interpolation"], antialias=True)
        mean, std = (
            constant(tuple(self.settings[key]), x, x.dtype)[:, None, None] for key in ("mean", "std")
        )
        x = ((x.clamp(0, 1) - mean) / std).contiguous(memory_format=torch.channels_last)
        if x.is_cuda and not torch.is_autocast_enabled("cuda"):
            half = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
            with torch.autocast("cuda", dtype=half):
                return self._feature_map(x)
        return self._feature_map(x)

    def _feature_map(self, x: Tensor) -> Tensor:
        library = self.settings["library"]
        if library == "timm":
            out = self.network.forward_features(x)
            if out.ndim == 4 and out.shape[1] != self.network.num_features:
                out = out.permute(0, 3, 1, 2)
        elif library == "hf":
            out = self.network(pixel_values=x).last_hidden_state
        elif hasattr(self.network, "class_token"):
            tokens = self.network._process_input(x)
            out = self.network.encoder(
                torch.cat([self.network.class_token.expand(len(x), -1, -1), tokens], 1)
            )
        else:
            out = self.network(x)
        if out.ndim == 4:
            return out
        # Patch tokens come last, after any class and register tokens.
        rows, columns = (side // self.settings["stride"] for side in x.shape[-2:])
        if not 0 <= out.shape[1] - rows * columns <= 16:
            raise InputError(f"the tokens of {self.settings['name']} do not form a {rows}x{columns} grid")
        return out[:, -rows * columns :].mT.unflatten(2, (rows, columns))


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
    local, arguments = Path(name).is_dir(), {}
    if local:
        arguments = json.loads((Path(name) / "config.json").read_text(encoding="utf-8")).get("model_args", {})
    elif name.startswith(("hf-hub:", "hf_hub:")):
        arguments = timm.models.load_model_config_from_hf(name[7:])[2]
    network = timm.create_model(f"local-dir:{name}" if local else name, pretrained=True, num_classes=0)
    config, data = network.pretrained_cfg, timm.data.resolve_model_data_config(network)
    patch = getattr(getattr(network, "patch_embed", None), "patch_size", (32,))
    return network, {
        "architecture": config["architecture"],
        "arguments": {key: value for key, value in arguments.items() if key != "num_classes"},
        **_preprocessing(
            data["mean"],
            data["std"],
            data["input_size"][-1],
            data["interpolation"] == "bicubic",
            patch[0],
            config.get("fixed_input_size", False),
        ),
    }


def _hf(name: str) -> tuple[nn.Module, Settings]:
    transformers = import_extra("transformers", "backbones", f"the backbone hf:{name}")
    network = transformers.AutoModel.from_pretrained(name, trust_remote_code=False, dtype=torch.float32)
    network = getattr(network, "vision_model", network)  # CLIP and its kin
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    sizes = dict(processor["crop_size"] if processor.get("do_center_crop") else processor["size"])
    config, normalise = network.config, processor.get("do_normalize", True)
    patches = hasattr(config, "patch_size") and not hasattr(config, "depths")
    hierarchical_tokens = hasattr(config, "window_size")
    return network, {
        "architecture": _inert(json.loads(config.to_json_string(use_diff=False))),
        **_preprocessing(
            processor["image_mean"] if normalise else (0, 0, 0),
            processor["image_std"] if normalise else (1, 1, 1),
            sizes.get("shortest_edge") or sizes["height"],
            processor.get("resample") == 3,
            config.patch_size if patches else 32,
            (patches or hierarchical_tokens) and not config.model_type.startswith("dino"),
        ),
    }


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
    return _torchvision_body(model), {
        "architecture": name,
        **_preprocessing(
            transform.mean,
            transform.std,
            transform.crop_size[0],
            transform.interpolation.value == "bicubic",
            getattr(model, "patch_size", 32),
            hasattr(model, "class_token") or name.startswith("maxvit"),
        ),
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
