"""Write the stored models and shards of the current file format, with their expected predictions.

Run it once, when the format version rises. Fixtures of earlier versions are never written again:
they prove that later releases still open those files.
"""

import json
from pathlib import Path

import numpy as np
from PIL import Image

import torchmil
from torchmil.cli import main
from torchmil.demo import make_mosaics
from torchmil.extraction.features.region_features import SOURCES
from torchmil.io.migrations import FORMAT_VERSION
from torchmil.learners import LEARNERS, learner_named

SMALL = {
    "gpmil": {"inducing": 8},
    "ebmil": {"rounds": 8},
    "attention-mil": {"hidden": 8},
    "clam": {"hidden": 8},
    "transmil": {"hidden": 8},
    "mi-boosting": {"rounds": 8},
    "ensemble": {"members": [torchmil.SetKernelGP(), torchmil.GPMIL(inducing=8, latents=2)]},
}

folder = Path(__file__).parents[1] / "tests" / "fixtures" / f"format-{FORMAT_VERSION}"
(folder / "images").mkdir(parents=True)
mosaics = make_mosaics(8)
for i, image in enumerate(mosaics.images):
    Image.fromarray(image).resize((64, 48)).save(folder / "images" / f"{i}.png")
for out, features, affinity in (
    ("bags", "dwt+position", "features"),
    ("every-source", "+".join(SOURCES), "colour"),
):
    options = ["--features", features, "--affinity", affinity, "--regions", "3"]
    main(["extract", str(folder / "images"), "--out", str(folder / out), *options])
terms = [[term for term in row if term in ("brick", "grass", "space")] for row in mosaics.terms]
expected = {}
for name in LEARNERS:
    learner = learner_named(name).set_params(**SMALL.get(name, {}))
    annotator = torchmil.Annotator(learner=learner, device="cpu").fit(folder / "bags", terms)
    annotator.save(folder / f"{name}.safetensors")
    results = annotator.annotate(folder / "bags")
    expected[name] = {
        "terms": [result.terms for result in results],
        "scores": [[round(score, 6) for score in result.scores.values()] for result in results],
        "first_region_scores": results[0].region_scores.astype(float).round(6).tolist(),
    }
(folder / "expected.json").write_text(json.dumps(expected) + "\n")

# One more model is fitted on the images, and keeps its masks.
(folder / "head").mkdir()
annotator = torchmil.Annotator(features="dwt", learner=torchmil.LinearProbe(), mask_steps=200, device="cpu")
annotator.fit(folder / "images", terms).save(folder / "head" / "model.safetensors")
np.savez_compressed(
    folder / "head" / "masks.npz", [each.mask for each in annotator.annotate(folder / "images")]
)
