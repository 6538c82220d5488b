import json
import sys

import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from samples import photos

import torchmil
from torchmil import Annotator, CitationKNN, InputError, NCut, RegionFeatures
from torchmil.extraction.features.backbones import Backbone
from torchmil.extraction.stages import describe, fingerprint


def fetch(spec, device):
    """These tests download two small models, and skip where the hub is out of reach."""
    library, _, name = spec.partition(":")
    try:
        hf_hub_download(f"timm/{name}" if library == "timm" else name, "config.json")
    except LocalEntryNotFoundError as error:
        pytest.skip(str(error))
    return RegionFeatures(spec).to(device)


def whole_image(features, images):
    return features(images, torch.zeros_like(images[:, 0], dtype=torch.int64)).instances


def assert_alike(found, expected):
    assert torch.cosine_similarity(found.cpu(), expected).min() > 0.995


def test_timm_features_equal_the_models_own_pooled_output(device):
    import timm

    features, images = fetch("timm:resnet18.a1_in1k", device), photos(112, 112)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0})
    assert_alike(whole_image(features.train(), images.to(device)), model(transform(images / 255)).detach())


def test_hf_features_equal_the_mean_patch_token(device):
    from transformers import AutoImageProcessor, AutoModel

    features, images = fetch("hf:facebook/dinov2-small", device), photos(112, 112)[:2]
    processor = AutoImageProcessor.from_pretrained("facebook/dinov2-small", size={"shortest_edge": 224})
    with torch.no_grad():
        tokens = AutoModel.from_pretrained("facebook/dinov2-small")(
            **processor(list(images), return_tensors="pt")
        )
    assert_alike(whole_image(features, images.to(device)), tokens.last_hidden_state[:, 1:].mean(1))


def save_tiny(library, folder):
    if library == "hf":
        import transformers

        config = transformers.ViTConfig(
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
            image_size=32,
            patch_size=8,
        )
        transformers.ViTModel(config).save_pretrained(folder)
        transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    else:
        import timm

        timm.models._hub.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)


@pytest.mark.parametrize("library", ["hf", "timm"])
def test_a_model_file_holds_its_backbone(library, tmp_path, device):
    save_tiny(library, tmp_path / "net")
    images = list(photos(40, 56))
    annotator = Annotator(NCut(3), str(tmp_path / "net"), CitationKNN(), device=device).fit(
        images, list("abab")
    )
    annotator.save(tmp_path / "model.safetensors")
    (tmp_path / "net").rename(tmp_path / "gone")
    loaded = torchmil.load(tmp_path / "model.safetensors", device)
    assert loaded.predict_proba(images) == pytest.approx(annotator.predict_proba(images), abs=1e-5)
    assert fingerprint(loaded.extractor_) == fingerprint(annotator.extractor_)
    assert str(tmp_path) not in json.dumps(describe(loaded.extractor_))


@pytest.mark.parametrize(
    ("name", "shape"), [("resnet18", (512, 7, 11)), ("mobilenet_v3_small", (576, 7, 11))]
)
def test_torchvision_networks_stop_before_pooling(name, shape, monkeypatch, device):
    from torchvision import models

    build = models.get_model
    monkeypatch.setattr(models, "get_model", lambda name, weights: build(name, weights=None))
    backbone = Backbone.fetch(f"torchvision:{name}").to(device)
    assert backbone(torch.rand(1, 3, 40, 62, device=device)).shape[1:] == shape
    assert backbone.settings["mean"] == [0.485, 0.456, 0.406]
    Backbone.rebuild(backbone.settings).load_state_dict(backbone.state_dict())


def test_a_missing_extra_or_model_is_explained(monkeypatch):
    with pytest.raises(InputError, match="cannot load the backbone 'torchvision:nothing'"):
        RegionFeatures("torchvision:nothing")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ImportError, match=r"pip install .*\[backbones\]"):
        RegionFeatures("timm:resnet18")
