import numpy as np
import pytest
from sklearn import metrics

from torchmil import InputError
from torchmil.evaluation import score_classes, score_terms, summarize
from torchmil.tasks import bootstrap
from torchmil.tasks.bootstrap import Bootstrap
from torchmil.tasks.measures import Answers, class_measures, term_measures, top_k_measures


def by_scikit_learn(truth, confidence):
    known = ~np.isnan(truth)
    columns = [(truth[known[:, t], t], confidence[known[:, t], t]) for t in range(truth.shape[1])]
    scored = [(y, p) for y, p in columns if 0 < y.sum() < len(y)]
    by_term = {
        "map": metrics.average_precision_score,
        "roc_auc": metrics.roc_auc_score,
        "precision": lambda y, p: metrics.precision_score(y, p > 0.6, zero_division=0),
        "recall": lambda y, p: metrics.recall_score(y, p > 0.6),
        "f1": lambda y, p: metrics.f1_score(y, p > 0.6),
    }
    y, p = truth[known], confidence[known]
    tenths = np.minimum((10 * p).astype(int), 9)
    return {name: np.mean([measure(*pair) for pair in scored]) for name, measure in by_term.items()} | {
        "hamming_loss": metrics.hamming_loss(y, p > 0.6),
        "calibration_error": sum(abs((p - y)[tenths == tenth].sum()) for tenth in range(10)) / len(y),
        "brier": metrics.brier_score_loss(y, p),
    }


def resamples(images, count):
    (weights,) = Bootstrap(images, resamples=count).weights()
    return weights, [np.repeat(np.arange(images), column.astype(int)) for column in weights.T]


def test_weights_give_the_scores_of_the_resamples_with_ties_unknowns_and_rare_terms():
    rng = np.random.default_rng(0)
    confidence = rng.random((40, 5)).round(1)
    truth = np.where(rng.random((40, 5)) < 0.2, np.nan, rng.random((40, 5)) < confidence)
    truth[:, 3], truth[:, 4] = np.arange(40) == 7, 0
    answers, (weights, draws) = Answers(truth, confidence, confidence > 0.6), resamples(40, 12)
    found = term_measures(answers, weights)
    assert len({7 in rows for rows in draws}) == 2
    for r, rows in enumerate(draws):
        expected = by_scikit_learn(truth[rows], confidence[rows])
        assert {key: found[key][r] for key in found} == pytest.approx(expected)
        plain = score_terms(truth[rows], confidence[rows], "abcde", 0.65)
        assert {key: plain[key] for key in found} == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
def test_class_and_top_k_measures_equal_scikit_learns_on_the_resamples():
    rng = np.random.default_rng(1)
    true, confidence = np.append(rng.integers(0, 3, 29), 3), rng.dirichlet(np.ones(4), 30)
    truth, top = np.eye(4)[true], (-confidence).argsort().argsort() < 2
    weights, draws = resamples(30, 10)
    found = class_measures(truth, confidence, weights) | top_k_measures(
        Answers(truth, confidence, top), weights
    )
    for r, rows in enumerate(draws):
        pair = true[rows], confidence[rows].argmax(1)
        precision, recall, *_ = metrics.precision_recall_fscore_support(
            truth[rows], top[rows], labels=np.unique(true[rows]), average="macro", zero_division=0
        )
        assert [values[r] for values in found.values()] == pytest.approx(
            [
                metrics.accuracy_score(*pair),
                metrics.balanced_accuracy_score(*pair),
                *(precision, recall, 2 * precision * recall / (precision + recall)),
            ]
        )
    confusion = score_classes(truth, confidence, "abcd")["confusion_matrix"]
    assert confusion == metrics.confusion_matrix(true, confidence.argmax(1)).tolist()


def test_an_image_without_one_class_is_counted_and_left_out():
    scores = score_classes([[1, 0], [0, 0], [1, 1], [np.nan] * 2], [[0.9, 0.1]] * 4, "ab")
    assert (scores["accuracy"], scores["without_one_class"]) == (1, 3)
    assert scores["confusion_matrix"] == [[1, 0], [0, 0]]


def test_intervals_are_seeded_and_copies_of_a_patient_do_not_narrow_them(monkeypatch):
    truth, confidence = np.eye(2)[[0] * 400], np.eye(2)[np.repeat([0] * 20 + [1] * 20, 10)]

    def interval(**options):
        return summarize(truth, confidence, "ab", task="classes", **options)["intervals"]["accuracy"]

    patients = np.arange(400) // 10
    for units, found in ((400, interval()), (40, interval(groups=patients))):
        assert np.ptp(found) == pytest.approx(2 * 1.96 * 0.5 / units**0.5, rel=0.1)
    assert interval(groups=["one"] * 400) is None
    first = interval()
    monkeypatch.setattr(bootstrap, "_WEIGHTS_AT_ONCE", 400 * 64)
    assert first == interval() != interval(seed=1)


def test_intervals_surround_the_estimate_with_many_rare_terms():
    rng = np.random.default_rng(0)
    truth = rng.random((200, 100)) < 0.3 / np.arange(1, 101)
    confidence = (rng.random(truth.shape) + truth * 3 / np.arange(1, 101) ** 0.7).clip(0, 2) / 2
    scores = summarize(truth, confidence, list(map(str, range(100))), top_k=5, resamples=200)
    assert all(low < scores[key] < high for key, (low, high) in scores["intervals"].items())


def test_coverage_by_hand():
    truth, sets = [[1, 1, 0], [0, 1, 0], [0, 0, 0]], [["a"], ["b", "c"], []]
    scores = summarize(truth, np.zeros((3, 3)), "abc", sets=sets)
    assert (scores["coverage"], scores["mean_set_size"]) == (0.75, 1)


@pytest.mark.parametrize(
    "options",
    [{"predicted": [[1]]}, {"sets": [["z"], []]}, {"groups": [1]}, {"task": "auto"}, {"resamples": 0}],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        summarize([[1], [0]], [[0.9], [0.1]], "a", **options)
