"""``fit``'s training options, its ranks, and ``suggest``."""

import csv
import io
import sys

import numpy as np
import pytest
import torch
from samples import planted

import torchmil
from torchmil.cli import fit as fit_command
from torchmil.evaluation.suggestion import most_useful
from torchmil.learners.common import neural
from torchmil.tasks import Terms


@pytest.fixture
def cohort(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(neural, "_FEWEST_STEPS", 40)
    (tmp_path / "bags").mkdir()
    bags, y = planted(33, terms=1)
    for i, bag in enumerate(bags):
        np.save(f"bags/{'=' * (i == 32)}s{i}.npy", bag)
    for name, rows in (("train", range(21)), ("valid", range(21, 29))):
        (tmp_path / f"{name}.csv").write_text(
            "image,tumour\n" + "".join(f"s{i}.npy,{y[i, 0]}\n" for i in rows)
        )
    return tmp_path


FIT = ("fit", "bags", "--labels", "train.csv", "--learner", "clam")


def test_an_interrupted_fit_resumes_and_its_report_has_the_curves(cli, cohort, monkeypatch):
    monkeypatch.setattr(fit_command, "_QUIET_SECONDS", 0)
    monkeypatch.setattr("torchmil.learners.common.training._COST", 1e9)
    with monkeypatch.context() as patch:
        patch.setattr(fit_command, "say", lambda line: "step 30" in line and sys.exit(143))
        assert cli(*FIT, "--validation", "valid.csv").status == 143
    result = cli(*FIT, "--validation", "valid.csv")
    assert "Resumed from" in result.err and "step 30," in result.err and "step 20," not in result.err
    assert "Kept step" in result.err and not list(cohort.glob("*.checkpoint"))
    assert cli("annotate", "model.safetensors", "bags", "--report", "report.html").status == 0
    assert 'alt="Training curves"' in (cohort / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--validation", "train.csv"), "with the training labels"),
        (("--validation", "20"), "at most 0.5"),
        (("--patience", "3"), "needs --validation"),
        (("--checkpoint", "train.csv"), "would be replaced"),
        (("--checkpoint", "valid.csv"), "name another file"),
        (("--learner", "gpmil", "--epochs", "3"), "needs a neural learner"),
        (("--learner", "linear-probe", "--validation", "0.2"), "does not apply"),
    ],
)
def test_options_that_cannot_work_are_refused(cli, cohort, options, message):
    result = cli(*FIT, *options)
    assert result.status == 2 and message in result.err


def test_suggest_lists_only_unlabelled_images_as_text(cli, cohort):
    cli(*FIT, "--learner", "linear-probe")
    rows = list(csv.DictReader(io.StringIO(cli("suggest", "model.safetensors", "bags", "--count", 5).out)))
    assert len({row["image"] for row in rows}) == 5 and all(
        0 <= float(row["uncertainty"]) <= 1 for row in rows
    )
    result = cli("suggest", "model.safetensors", "bags", "--labels", "valid.csv", "--out", "next.csv")
    names = {line.split(",")[0] for line in (cohort / "next.csv").read_text().splitlines()[1:]}
    assert names == {"s29.npy", "s30.npy", "s31.npy", "'=s32.npy"} and "Only 4 of the 33" in result.err


def test_suggestions_are_doubtful_and_varied():
    looks = torch.eye(4).repeat_interleave(5, 0)  # four kinds of five copies
    doubt = Terms().uncertainty(torch.tensor([0.5, 0.6, 0.7, 0.999]).repeat_interleave(5)[:, None])
    assert [row // 5 for row in most_useful(doubt, looks, 3)] == [0, 1, 2]
    assert most_useful(doubt, looks, 1, labelled=looks[:1])[0] // 5 == 1
    assert sorted(most_useful(doubt, looks, 99)) == list(range(20))


RANKS = """
import gc, weakref
import torch.distributed as dist
from torchmil import CLAM, evaluation, io
from torchmil.learners.common import neural
import numpy as np

neural._FEWEST_STEPS = 40
dist.init_process_group("gloo")
bags, labels = io.open_bags("bags"), io.read_labels("train.csv")
bags = bags[[bags.names.index(name) for name in labels.images]]
model = CLAM(hidden=8, dropout=0.0, batch_size=2, epochs=1).fit(bags, labels, distributed=True)
model.save(f"rank{dist.get_rank()}")
rows = evaluation.compare("bags", labels, learners=["linear-probe"], folds=3, device="cpu", distributed=True)
np.save(f"folds{dist.get_rank()}", rows.confidences[0])
times = np.stack([np.arange(21) + 30 * labels.matrix[:, 0], np.arange(21) % 3 > 0], 1)
model.fit(bags, times, task="survival", distributed=True).save(f"survival{dist.get_rank()}")
group = weakref.ref(dist.group.WORLD)
dist.destroy_process_group()
gc.collect()
assert group() is None, "its threads may abort the process as it exits"
"""


def test_two_ranks_fit_and_compare_as_one_process_does(torchrun, cohort):
    """Batches of two and of one bag leave a rank without any."""
    (cohort / "ranks.py").write_text(RANKS)
    torchrun("ranks.py")
    bags, labels = torchmil.io.open_bags("bags"), torchmil.io.read_labels("train.csv")
    bags = bags[[bags.names.index(name) for name in labels.images]]
    alone = torchmil.CLAM(hidden=8, dropout=0.0, batch_size=2, epochs=1).fit(bags, labels)
    rows = torchmil.evaluation.compare("bags", labels, learners=["linear-probe"], folds=3, device="cpu")
    for rank in range(2):
        shared = torchmil.load(f"rank{rank}", "cpu")
        np.testing.assert_allclose(shared.predict_proba(bags), alone.predict_proba(bags), atol=1e-4)
        assert shared.history_[-1] == pytest.approx(alone.history_[-1], abs=1e-4)
        np.testing.assert_allclose(np.load(f"folds{rank}.npy"), rows.confidences[0], atol=1e-4)
    times = np.stack([np.arange(21) + 30 * labels.matrix[:, 0], np.arange(21) % 3 > 0], 1)
    risks = alone.fit(bags, times, task="survival").predict(bags)
    for rank in range(2):
        np.testing.assert_allclose(torchmil.load(f"survival{rank}", "cpu").predict(bags), risks, atol=1e-2)


def test_the_fit_command_on_two_ranks_writes_one_model_that_has_learned(torchrun, cohort):
    out = torchrun("-m", "torchmil", *FIT, "--epochs", 1, "--device", "cpu")
    assert out.count("Learned 'tumour' from 21 bags") == 1
    assert torchmil.load("model.safetensors", "cpu").score("bags", "valid.csv") > 0.9  # chance is about 0.5
