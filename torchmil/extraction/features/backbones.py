"""Pretrained networks as feature maps and as tile encoders: timm, transformers and torchvision."""

import json
import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.core.devices import constant, is_accelerator, seeded
from torchmil.core.errors import InputError, one_line
from torchmil.core.memory import is_out_of_memory
from torchmil.extraction.features.backbone_libraries import Settings, build_network, fetch_network

LIBRARIES = ("timm", "hf", "torchvision")


class Backbone(nn.Module):
    """A frozen network with its own preprocessing: ``(B, 3, H, W)`` in 0..1 to ``(B, C, h, w)``.

    The image is resized so that its shorter side is the network's input size, and is never cropped,
    since every region needs features. In an `Annotator`, a larger image keeps its size. ``settings`` rebuild
    the architecture without a download.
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
                network, settings = fetch_network(library, name)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot load the backbone {spec!r}: {one_line(error)}") from error
        folder = Path(name.removeprefix("local-dir:"))
        label = folder.resolve().name if folder.is_dir() else name
        backbone = cls(network, {"name": f"{library}:{label}", **settings})
        backbone._try_out()
        return backbone

    @classmethod
    def rebuild(cls, settings: Settings) -> "Backbone":
        """The architecture alone, from the library's own table of models, for weights from a model file."""
        with seeded(0):
            return cls(build_network(settings), settings)

    def _try_out(self) -> None:
        """Refuse now what would fail on the first image. Some networks take one size, and do not say so."""
        blank = torch.zeros(1, 3, 2, 3, device=next(self.parameters()).device)
        for settings in (self.settings, {"shape": [self.settings["size"]] * 2} | self.settings):
            self.settings = settings
            try:
                with torch.no_grad():
                    self(blank)
                return
            except Exception as error:  # networks raise every kind of error on a size that they cannot take
                if is_out_of_memory(error):
                    raise
                cause = error
        raise InputError(
            f"the backbone {self.settings['name']} is not supported, because it gives no map of features: "
            f"{one_line(cause)}. Choose another, or pass a module that returns a (B, C, h, w) map"
        ) from cause

    def train(self, mode: bool = True) -> "Backbone":
        """A frozen network stays in evaluation mode, so that no image affects another's features."""
        return super().train(mode and any(p.requires_grad for p in self.parameters()))

    def input_size(self, height: int, width: int) -> tuple[int, int]:
        size, stride = self.settings["size"], self.settings["stride"]
        if self.settings["fixed"] or "shape" in self.settings:
            return tuple(self.settings.get("shape", (size, size)))
        longest = 3.0  # times the shorter side
        if self.settings.get("follows_image"):
            size = max(size, min(height, width))
            longest = max(longest, max(height, width) / size)
        rows, columns = (min(longest, side / min(height, width)) * size / stride for side in (height, width))
        return max(1, round(rows)) * stride, max(1, round(columns)) * stride

    def forward(self, images: Tensor) -> Tensor:
        x = self._prepare(images)
        with _precision(x, half=is_accelerator(x.device)):
            return self._as_map(self._body(x), x)

    def embed(self, tiles: Tensor, half: bool | None = None) -> Tensor:
        """One vector per tile, pooled as the network's authors do.

        That is the class token for most transformers, joined with the mean patch token for Virchow,
        H0-mini and Midnight, and projected for CLIP and PLIP. For convolutional networks it is the average.

        Args:
            tiles: ``(B, 3, H, W)``, uint8 or floats in 0..1. They are resized only if the network expects
                another size. A ``(B, H, W, 3)`` batch seen through ``permute`` saves a copy.
            half: whether to compute in 16 bits. By default, on a GPU and on a CPU with bfloat16 instructions.

        Returns:
            ``(B, D)`` float32.
        """
        x = self._prepare(self._cropped(tiles))
        with _precision(x, computes_in_half(x.device) if half is None else half):
            return self._pooled(x).float()

    def _cropped(self, tiles: Tensor) -> Tensor:
        """The middle of each tile, for a network whose authors enlarge their tiles and then crop them."""
        if "crop" not in self.settings:
            return tiles
        side = round(self.settings["size"] / self.settings["crop"])
        x = tiles if tiles.is_floating_point() else tiles / 255
        if x.shape[-2:] != (side, side):
            x = F.interpolate(x, (side, side), mode=self.settings["interpolation"], antialias=True)
        start = (side - self.settings["size"]) // 2
        return x[..., start : start + self.settings["size"], start : start + self.settings["size"]]

    def _prepare(self, images: Tensor) -> Tensor:
        """Resized and normalised, with the channels last in memory."""
        size = self.input_size(images.shape[-2], images.shape[-1])
        x = images if images.is_floating_point() else images.float().div_(255)
        if size != x.shape[-2:]:
            x = F.interpolate(x, size, mode=self.settings["interpolation"], antialias=True)
        mean, std = (
            constant(tuple(self.settings[key]), x, x.dtype)[:, None, None] for key in ("mean", "std")
        )
        return (x.clamp(0, 1) - mean).div_(std).contiguous(memory_format=torch.channels_last)

    def _body(self, x: Tensor) -> Tensor:
        """A ``(B, C, h, w)`` map, or ``(B, tokens, C)``."""
        library = self.settings["library"]
        if library == "timm":
            out = self.network.forward_features(x)
            if isinstance(out, list | tuple):  # CrossViT and CoaT have branches; the last is the widest
                return out[-1]
            last = out.ndim == 4 and out.shape[1] != self.network.num_features
            return out.permute(0, 3, 1, 2) if last else out
        if library == "hf":
            return self.network(pixel_values=x).last_hidden_state
        if hasattr(self.network, "class_token"):
            tokens = self.network._process_input(x)
            return self.network.encoder(
                torch.cat([self.network.class_token.expand(x.shape[0], -1, -1), tokens], 1)
            )
        return self.network(x).relu() if self.settings.get("relu") else self.network(x)

    def _as_map(self, out: Tensor, x: Tensor) -> Tensor:
        if out.ndim == 4:
            return out
        rows, columns = self._grid(out, x)
        # Patch tokens come last, after any class and register tokens.
        return out[:, -rows * columns :].mT.unflatten(2, (rows, columns))

    def _grid(self, tokens: Tensor, x: Tensor) -> tuple[int, int]:
        count, (height, width) = tokens.shape[1], x.shape[-2:]
        rows, columns = height // self.settings["stride"], width // self.settings["stride"]
        if 0 <= count - rows * columns <= 16:
            return rows, columns
        side = math.isqrt(count)  # the network pools its tokens, or resizes its input
        if self.settings["library"] == "timm" and height == width and side > 1 and count - side**2 <= 2:
            return side, side
        raise InputError(f"the tokens of {self.settings['name']} do not form a {rows}x{columns} grid")

    def _pooled(self, x: Tensor) -> Tensor:
        both = self.settings.get("pooling") == "class+mean"
        if both:
            out = self._body(x)
        elif "projection" in self.settings:
            out = self.network.visual_projection(self.network(pixel_values=x).pooler_output)
        elif self.settings["library"] == "hf":
            result = self.network(pixel_values=x)
            pooled = getattr(result, "pooler_output", None)
            # ViT's dense pooler is not trained: its classifier reads the class token.
            dense = hasattr(getattr(self.network, "pooler", None), "dense")
            out = result.last_hidden_state if pooled is None or dense else pooled.flatten(1)
        elif self.settings["library"] == "timm":
            out = self.network(x)  # which has no classifier
        else:
            out = self._body(x)
        if out.ndim != 3:
            return out if out.ndim == 2 else out.float().mean((2, 3))
        patches = math.prod(self._grid(out, x))
        if both:
            return torch.cat([out[:, 0].float(), out[:, -patches:].float().mean(1)], 1)
        return out[:, 0] if out.shape[1] > patches else out.float().mean(1)


def computes_in_half(device: torch.device) -> bool:
    """Whether tiles are encoded in 16 bits there, unless the caller says otherwise."""
    return is_accelerator(device) or (device.type == "cpu" and _cpu_has_bfloat16())


@cache
def _cpu_has_bfloat16() -> bool:
    """Without these instructions, bfloat16 is emulated and slower than float32."""
    found: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(found.get("avx512_bf16") or found.get("amx_bf16")) and torch.backends.mkldnn.is_available()


def _precision(x: Tensor, half: bool) -> AbstractContextManager[object]:
    """Autocast if ``half``, unless the caller has chosen a type already."""
    if not half or torch.is_autocast_enabled(x.device.type):
        return nullcontext()
    old_gpu = x.is_cuda and not torch.cuda.is_bf16_supported(False)
    return torch.autocast(x.device.type, dtype=torch.float16 if old_gpu else torch.bfloat16)


# A backbone's early maps, which show finer detail than its last one. They come from the same pass.

_STRIDES = (4, 8, 16)  # of the stages of a convolutional network that are kept


class EarlyMaps:
    """Collects the maps of the first `Backbone` among some features.

    They are the last map at each of three strides of a convolutional network, or the tokens after half of a
    transformer's blocks. Its hooks stay on the network until `remove`, since no graph can add any.
    """

    def __init__(self, features: nn.Module) -> None:
        backbone = next((module for module in features.modules() if isinstance(module, Backbone)), None)
        self.backbone = backbone if backbone is not None and "stride" in backbone.settings else None
        middle = self.backbone and _middle_block(self.backbone.network)
        self.passes: dict[int, tuple[tuple[int, int], dict[str, Tensor]]] = {}  # by thread
        layers = self.backbone.network.named_modules() if self.backbone else ()
        self.hooks = [
            layer.register_forward_hook(partial(self._keep, layer is middle))
            for name, layer in layers
            if name.count(".") < 3
        ]

    def remove(self) -> None:
        for hook in self.hooks:
            hook.remove()

    @contextmanager
    def __call__(self, height: int, width: int) -> Iterator[dict[str, Tensor]]:
        """While it is open, a pass over images of this size fills the result with ``(B, C, h, w)`` maps."""
        found: dict[str, Tensor] = {}
        self.passes[_thread()] = self.backbone.input_size(height, width) if self.backbone else (0, 0), found
        try:
            yield found
        finally:
            del self.passes[_thread()]
        if "stride 4" in found:  # no finer than the cells
            found["stride 4"] = F.avg_pool2d(found["stride 4"], 2, ceil_mode=True)

    def _keep(self, is_middle: bool, layer: nn.Module, _: object, output: object) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if self.backbone is None or not isinstance(output, Tensor) or _thread() not in self.passes:
            return
        size, found = self.passes[_thread()]
        last_stride = self.backbone.settings["stride"]
        if output.ndim == 3 and is_middle:
            rows, columns = (side // last_stride for side in size)
            if 0 <= output.shape[1] - rows * columns <= 16:  # class and register tokens come first
                found["middle block"] = output[:, -rows * columns :].mT.unflatten(2, (rows, columns))
        for stride in _STRIDES if last_stride > _STRIDES[-1] else ():
            if output.shape[2:] == (size[0] // stride, size[1] // stride):
                found[f"stride {stride}"] = output


def _thread() -> int:
    return 0 if torch.compiler.is_compiling() else threading.get_ident()


@contextmanager
def early_maps(features: nn.Module, height: int, width: int) -> Iterator[dict[str, Tensor]]:
    """`EarlyMaps` for one pass, which leaves no hooks behind."""
    collector = EarlyMaps(features)
    try:
        with collector(height, width) as found:
            yield found
    finally:
        collector.remove()


def _middle_block(network: nn.Module) -> nn.Module | None:
    stacks = [module for module in network.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    blocks = max(stacks, key=len, default=())
    return blocks[len(blocks) // 2 - 1] if len(blocks) > 1 else None
