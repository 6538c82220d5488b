"""Each family against its own forward pass. The weights are random, and the large networks are miniatures."""

import json

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from torchvision import models

from torchmil import InputError
from torchmil.extraction.features.backbones import Backbone, EarlyMaps
from torchmil.learners.common.tracing import traced

GATED = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
SMALL = {"embed_dim": 48, "depth": 1, "num_heads": 2}
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
VIRCHOW = {"img_size": 224, "init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": ""}
UNI2 = {"init_values": 1e-5, "mlp_ratio": 2.66667 * 2, "no_embed_class": True, "reg_tokens": 8}
# The architecture, what config.json gives, and what only the card does.
PATHOLOGY = {
    "MahmoodLab/UNI": ("vit_large_patch16_224", {}, {"init_values": 1e-5}),
    "MahmoodLab/UNI2-h": ("vit_giant_patch14_224", {}, UNI2 | GATED),
    "paige-ai/Virchow": ("vit_huge_patch14_224", VIRCHOW, GATED),
    "paige-ai/Virchow2": ("vit_huge_patch14_224", VIRCHOW | {"reg_tokens": 4}, GATED),
    "bioptimus/H0-mini": ("vit_base_patch14_reg4_dinov2", {"img_size": 224, "global_pool": ""}, GATED),
    "bioptimus/H-optimus-0": ("vit_giant_patch14_reg4_dinov2", {}, {"img_size": 224}),
}


def tiles(height, width=None):
    return torch.randint(256, (2, 3, height, width or height), dtype=torch.uint8)


def normalised(images, mean, std):
    return (images / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


def assert_close(found, expected):
    assert (found - expected).abs().max() < 1e-4 * expected.abs().max()


def save_timm(folder, architecture, given, unsaid=None, shape=(224, 224), fixed=True):
    network = timm.create_model(architecture, num_classes=0, **given, **unsaid or {}).eval()
    for name, parameter in network.requires_grad_(False).named_parameters():
        if name.endswith(("gamma", "_token")):
            parameter.normal_()
    folder.mkdir(parents=True)
    save_file({k: v.clone() for k, v in network.state_dict().items()}, folder / "model.safetensors")
    data = {"input_size": [3, *shape], "fixed_input_size": fixed, "num_classes": 0}
    config = {"architecture": architecture, "model_args": given, "pretrained_cfg": data}
    (folder / "config.json").write_text(json.dumps(config))
    return network


def saved_and_loaded(backbone):
    loaded = Backbone.rebuild(json.loads(json.dumps(backbone.settings)))
    loaded.load_state_dict(backbone.state_dict())
    return loaded


@pytest.mark.parametrize(
    ("name", "source"),
    [(name, source) for name in PATHOLOGY for source in ("hub", "folder")]
    + [(name, "renamed") for name in list(PATHOLOGY)[:5]],
)
def test_pathology_backbones_follow_their_cards(name, source, tmp_path, monkeypatch):
    architecture, given, unsaid = PATHOLOGY[name]
    folder = tmp_path / (name if source == "folder" else "weights")
    network = save_timm(folder, architecture, given | SMALL, unsaid)
    if source == "hub":
        monkeypatch.setattr(
            timm.models._hub, "hf_hub_download", lambda repo_id, filename, **_: str(folder / filename)
        )
    backbone = saved_and_loaded(Backbone.fetch(f"timm:hf-hub:{name}" if source == "hub" else str(folder)))
    images = tiles(224)
    tokens = network.forward_features(normalised(images, *(OPTIMUS if "H-optimus" in name else IMAGENET)))
    patches = tokens[:, network.num_prefix_tokens :]
    both = "Virchow" in name or "H0-mini" in name
    assert_close(backbone.embed(images, False), torch.cat([tokens[:, 0], *[patches.mean(1)] * both], 1))
    assert_close(backbone(images / 255).flatten(2).mT, patches)


@pytest.mark.parametrize(
    ("architecture", "given", "shape", "fixed", "grid"),
    [
        ("test_resnet", {}, (64, 64), False, (2, 3)),
        ("test_convnext", {}, (64, 64), False, (2, 3)),
        ("test_vit", {"img_size": [64, 32]}, (64, 32), True, (4, 2)),
        ("vit_tiny_patch16_224", {"depth": 1}, (224, 224), False, (14, 14)),  # has one size, unsaid
        ("xcit_nano_12_p16_224", {"depth": 1}, (64, 64), False, (4, 6)),
        ("efficientvit_m0", {}, (224, 224), True, (4, 4)),
        ("crossvit_tiny_240", {"depth": [[1, 1, 0]]}, (240, 240), True, (14, 14)),
        ("coat_tiny", {"serial_depths": [1] * 4, "parallel_depth": 1}, (64, 64), True, (2, 2)),
        ("coat_lite_tiny", {"serial_depths": [1] * 4}, (64, 64), True, (2, 2)),
    ],
)
def test_timm_families(architecture, given, shape, fixed, grid, tmp_path):
    sized = {"img_size": shape} if architecture.startswith("coat") else {}
    network = save_timm(tmp_path / "net", architecture, given, sized, shape, fixed)
    backbone, images = saved_and_loaded(Backbone.fetch(str(tmp_path / "net"))), tiles(*shape)
    assert_close(backbone.embed(images, False), network(normalised(images, *IMAGENET)))
    assert backbone(torch.rand(1, 3, 40, 60)).shape[2:] == grid


def test_a_network_without_a_map_is_refused_when_it_is_fetched(tmp_path):
    save_timm(tmp_path / "net", "pit_ti_224", {"depth": [1, 1, 1]})
    with pytest.raises(InputError, match="timm:net is not supported"):
        Backbone.fetch(str(tmp_path / "net"))


def torchvision_pair(name, monkeypatch, model):
    with monkeypatch.context() as patch:
        patch.setattr(models, "get_model", lambda name, weights: model.eval().requires_grad_(False))
        return Backbone.fetch(f"torchvision:{name}")


AS_PRETRAINED = {"transform_input": True, "init_weights": False}


@pytest.mark.parametrize(
    ("name", "build", "head"),
    [
        ("googlenet", lambda: models.googlenet(aux_logits=False, **AS_PRETRAINED), "fc"),
        ("inception_v3", lambda: models.inception_v3(**AS_PRETRAINED), "fc"),
        ("densenet121", lambda: models.DenseNet(4, (1, 1, 1, 1), 8), "classifier"),
        ("shufflenet_v2_x0_5", models.shufflenet_v2_x0_5, "fc"),
        ("mobilenet_v3_small", models.mobilenet_v3_small, "classifier"),
        ("resnet18", lambda: models.ResNet(models.resnet.BasicBlock, [1] * 4), "fc"),
        ("swin_t", lambda: models.SwinTransformer([4, 4], 8, [1] * 4, [1] * 4, [7, 7]), "head"),
        ("vit_b_32", lambda: models.VisionTransformer(224, 32, 1, 2, 16, 16), "heads"),
    ],
)
def test_torchvision_families(name, build, head, monkeypatch):
    model = build().requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)  # so that the input still matters at the end
    setattr(model, head, torch.nn.Identity())
    backbone = torchvision_pair(name, monkeypatch, model)
    backbone.settings["size"] = size = 224 if name.startswith("vit") else 96
    images = tiles(size)
    expected = model(normalised(images, *IMAGENET))
    assert_close(backbone.embed(images, False), expected)
    if not name.startswith("vit"):
        assert_close(backbone(images / 255).mean((2, 3)), expected)


def test_released_settings_keep_their_behaviour(monkeypatch):
    model, images = models.DenseNet(4, (1, 1, 1, 1), 8), tiles(224)
    backbone = torchvision_pair("densenet121", monkeypatch, model)
    del backbone.settings["relu"]
    assert_close(backbone(images / 255), model.features(normalised(images, *IMAGENET)))
    # Another setting would stop bags that were extracted before from matching their model.
    plain = torchvision_pair("squeezenet1_1", monkeypatch, models.squeezenet1_1())
    assert (
        " ".join(sorted(plain.settings))
        == "architecture fixed interpolation library mean name size std stride"
    )


TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.mark.parametrize(
    ("family", "shape", "pooled"),
    [("ViT", (32, 32), False), ("ViT", (32, 16), False), ("CLIPVision", (32, 32), True)],
)
def test_transformers_families(family, shape, pooled, tmp_path):
    size = shape[0] if shape[0] == shape[1] else list(shape)
    config = getattr(transformers, f"{family}Config")(**TINY, image_size=size, patch_size=8)
    network = getattr(transformers, f"{family}Model")(config).eval().requires_grad_(False)
    network.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=dict(zip(("height", "width"), shape))).save_pretrained(tmp_path)
    backbone, images = saved_and_loaded(Backbone.fetch(str(tmp_path))), tiles(*shape)
    result = network(pixel_values=images / 127.5 - 1)
    assert_close(
        backbone.embed(images, False), result.pooler_output if pooled else result.last_hidden_state[:, 0]
    )
    assert_close(backbone(images / 255).flatten(2).mT, result.last_hidden_state[:, 1:])


def test_naflex_is_refused(tmp_path):
    transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**TINY)).save_pretrained(tmp_path)
    transformers.Siglip2ImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"NaFlex.*not supported"):
        Backbone.fetch(str(tmp_path))


def test_tiles_in_any_form_and_in_16_bits_give_the_same_vectors(tmp_path, device):
    save_timm(tmp_path / "net", "test_resnet", {}, shape=(64, 64), fixed=False)
    backbone, images = Backbone.fetch(str(tmp_path / "net")).to(device), tiles(64).to(device)
    exact, half = backbone.embed(images, False), backbone.embed(images, True)
    assert half.dtype == torch.float32 and not torch.equal(half, exact)
    assert torch.cosine_similarity(half, exact).min() > 0.999
    assert_close(backbone.embed(images.contiguous(memory_format=torch.channels_last) / 255, False), exact)
    assert backbone.embed(tiles(80).to(device)).shape == exact.shape


def test_gigapath_enlarges_and_crops_its_tiles_as_its_authors_do(tmp_path):
    given = SMALL | {"img_size": 224, "patch_size": 16}
    network = save_timm(tmp_path / "prov-gigapath", "vit_giant_patch14_dinov2", given)
    backbone = saved_and_loaded(Backbone.fetch(str(tmp_path / "prov-gigapath")))
    images = tiles(256)
    assert_close(backbone.embed(images, False), network(normalised(images[..., 16:240, 16:240], *IMAGENET)))


@pytest.mark.parametrize("fault", [None, "has no place for", "lacks"])
def test_a_network_that_is_not_its_weights_own_is_refused(tmp_path, fault):
    config = transformers.Dinov2Config(**TINY, image_size=32, patch_size=8)
    transformers.Dinov2ForImageClassification(config).save_pretrained(tmp_path)
    transformers.BitImageProcessor(crop_size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    weights = {name: value.clone() for name, value in load_file(tmp_path / "model.safetensors").items()}
    if fault == "lacks":
        del weights["dinov2.layernorm.weight"]
    elif fault:
        weights["dinov2.embeddings.register_tokens"] = torch.ones(1, 4, config.hidden_size)  # as Hibou has
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    if fault is None:
        assert Backbone.fetch(str(tmp_path)).embed(tiles(32)).shape == (2, config.hidden_size)
    else:
        with pytest.raises(InputError, match=f"other features than its authors'.* {fault} the weights"):
            Backbone.fetch(str(tmp_path))


def test_midnight_follows_its_card(tmp_path):
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=518
    )
    network = transformers.Dinov2Model(config).eval()
    network.save_pretrained(tmp_path / "midnight")
    images = tiles(224)
    tokens = network(normalised(images, [0.5] * 3, [0.5] * 3)).last_hidden_state
    backbone = saved_and_loaded(Backbone.fetch(str(tmp_path / "midnight")))
    assert_close(backbone.embed(images, False), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


def test_clip_and_plip_give_their_projected_image_features(tmp_path):
    config = transformers.CLIPConfig(
        text_config=TINY, vision_config=TINY | {"image_size": 32, "patch_size": 8}, projection_dim=5
    )
    network = transformers.CLIPModel(config).eval()
    network.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    images = tiles(32)
    expected = network.get_image_features(pixel_values=images / 127.5 - 1)
    found = saved_and_loaded(Backbone.fetch(str(tmp_path))).embed(images, False)
    assert_close(found, getattr(expected, "pooler_output", expected))
    assert found.shape == (2, 5)


def test_a_traced_transformer_gives_its_middle_block(tmp_path):
    save_timm(tmp_path / "vit", "vit_tiny_patch16_224", SMALL | {"depth": 2, "img_size": 32}, shape=(32, 32))

    class Middle(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = Backbone.fetch(str(tmp_path / "vit"))
            self.early_maps = EarlyMaps(self.backbone)

        def forward(self, images):
            with self.early_maps(32, 32) as early:
                self.backbone(images)
            return early["middle block"]

    module, images = Middle(), tiles(32)
    assert_close(traced(module, module, [images])(images)[0], module(images))
