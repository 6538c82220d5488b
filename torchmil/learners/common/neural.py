"""The training loop that the neural learners share, and a user's own network as such a learner."""

import copy
import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.core.bags import Bags
from torchmil.core.devices import seeded, upload
from torchmil.core.errors import InputError, check_choice, check_count, check_positive, one_line
from torchmil.core.folds import calibration_folds
from torchmil.core.memory import empty_matrix, is_out_of_memory
from torchmil.learners.common.arguments import ClassWeight
from torchmil.learners.common.base import Learner
from torchmil.learners.common.descent import BAG_CAP, Loss, Minibatches, descend
from torchmil.learners.common.scaling import ScaledBags
from torchmil.learners.common.training import OPTIONS

_FEWEST_STEPS = 200
_PATIENCE = 8
_MORE_STEPS = 1.5  # for all the bags, and for the last quarter of the steps at a lower rate


@dataclass(eq=False, repr=False, init=False, kw_only=True)
class NeuralLearner(Learner):
    """Trains a network with AdamW, on the task's loss. A subclass builds the network.

    The network maps `Bags`, and in training a generator for its dropout, to ``(B, T)`` logits. Its
    ``explain(bags)`` gives those logits and ``(total, T)`` evidence, above zero for a term and below against.
    For outcomes, its ``contributions(bags)`` gives them and each instance's signed part in them.
    """

    models_instances = True

    hidden: int = 128
    epochs: int = 30
    min_steps: int | None = None
    batch_size: int = 32
    max_instances: int | None = BAG_CAP
    learning_rate: float = 2e-3
    weight_decay: float = 0.1
    dropout: float = 0.25
    class_weight: ClassWeight = None

    def training_options(self) -> frozenset[str]:
        return frozenset(OPTIONS)

    def _network(self, state: dict[str, Tensor] | None) -> torch.nn.Module:
        """A new network: from the settings, or shaped to take a saved ``state``."""
        raise NotImplementedError

    def _loss(self, bags: Bags, y: Tensor, weights: Tensor, generator: torch.Generator) -> Tensor:
        return self.task.loss(self.network_(bags, generator), y, weights)

    def _columns_in_loss(self, y: Tensor) -> int:
        """The loss of terms is a sum over them, and that of classes is not."""
        return 1 if self.task.exclusive else y.shape[1]

    def _prepared(self, bags: Bags) -> Bags:
        return _unit_columns(bags)

    def _steps(self, batches: Minibatches) -> int:
        return self.epochs * batches.steps_per_epoch

    def _build_children(self, state: dict[str, Tensor] | None) -> None:
        with seeded(self.seed):
            self.network_: Any = self._network(state).to(self.centre_.device, torch.float32)

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor | None:
        check_count("epochs", self.epochs)
        check_count("min_steps", self.min_steps, optional=True)
        check_count("batch_size", self.batch_size)
        check_count("max_instances", self.max_instances, optional=True)
        check_positive("learning_rate", self.learning_rate)
        if self.weight_decay < 0:
            raise InputError(f"weight_decay must be at least 0, got {self.weight_decay}")
        held_out = None
        enough = None
        if self.task.noise != "low" and self._training.validation is None:
            held_out, enough = self._stop_early_in_folds(data, y, groups)
        self._build_children(None)
        self.network_.bias.copy_(self.task.starting_bias(y))
        generator = torch.Generator(data.device).manual_seed(int(self.seed))
        rng = np.random.default_rng(self.seed)
        optimizer = torch.optim.AdamW(
            self.parameters(), self.learning_rate, weight_decay=self.weight_decay, fused=True
        )
        unit = ScaledBags(data.store, data.centre, data.factor * math.sqrt(data.width), data.budget)
        batches = Minibatches(
            unit, y, self.batch_size, rng, self.max_instances, self.uses_coords(), self._label_weights(y)
        )
        planned = max(self.min_steps or _FEWEST_STEPS, self._steps(batches))
        steps = min(planned, enough or planned)
        monitor = self._monitor(data, y)
        objective = _Objective(self.network_, partial(self._loss, generator=generator))
        loss = monitor.ranks.replicate(objective)
        descend(loss, batches, optimizer, steps, monitor, window=steps // 4, generator=generator)
        self.history_ = monitor.history
        return held_out

    def _stop_early_in_folds(
        self, data: ScaledBags, y: Tensor, groups: np.ndarray | None
    ) -> tuple[Tensor, int | None]:
        """Held-out scores, and how many steps to train. A network soon learns a noisy outcome by heart."""
        labels = y.cpu().numpy()
        folds = calibration_folds(labels, groups, self.seed)
        held_out = torch.full_like(y, torch.nan)
        best_steps = []
        for rows, inner in self.fit_folds(
            data.store, labels, groups, folds, self.task, self.source_weights_, self._training, _PATIENCE
        ):
            if len(inner.learned_):
                held_out[upload(rows, y.device)] = inner.predict_terms(data.store.select(rows))
                best_steps.append(min(inner.history_, key=lambda entry: entry["validation_loss"])["step"])
        return held_out, round(_MORE_STEPS * np.mean(best_steps)) if best_steps else None

    def _predict(self, bags: Bags) -> Tensor:
        return self.task.activate(self.network_(self._prepared(bags)))

    def _score_instances(self, bags: Bags) -> Tensor:
        return self._predict_and_score(bags)[1]

    def _predict_and_score(self, bags: Bags) -> tuple[Tensor, Tensor]:
        if self.task.signed:
            return self.network_.contributions(self._prepared(bags))
        logits, evidence = self.network_.explain(self._prepared(bags))
        # Unlike a sigmoid, this keeps large values apart.
        return self.task.activate(logits), 0.5 + evidence / (2 * (2 + evidence.abs()))


class _Objective(torch.nn.Module):
    """A network whose forward pass is its whole loss, as ``DistributedDataParallel`` needs."""

    def __init__(self, network: torch.nn.Module, loss: Loss) -> None:
        super().__init__()
        self.network = network
        self.loss = loss

    def forward(self, bags: Bags, y: Tensor, weights: Tensor) -> Tensor:
        return self.loss(bags, y, weights)


def _unit_columns(bags: Bags) -> Bags:
    """Rescale bags from a total variance of one to one in each column, where a network starts best."""
    if torch.compiler.is_compiling():
        return bags.with_instances(bags.instances * math.sqrt(bags.width))
    out = empty_matrix(len(bags.instances), bags.width, bags.instances.dtype, bags.device)
    return bags.with_instances(torch.mul(bags.instances, math.sqrt(bags.width), out=out))


# A user's own network as a learner.

_FORMS = {"bags": "Bags", "matrix": "one (N, D) bag", "batch": "(1, N, D)"}


@dataclass(eq=False, repr=False)
class NetworkLearner(NeuralLearner):
    """Your own network as a learner, which an `Annotator` takes like any other.

    The network gives a bag one logit for each term or class, or one score for an outcome. If it returns a
    tuple, the first item is used. Two classes may have one logit or two. An instance scores as a bag of one,
    unless the network has an ``explain`` like those of `torchmil.nn`. ``fit`` works on a copy.

    Args:
        network: a module that takes `Bags`, or one ``(N, D)`` bag, or one as ``(1, N, D)``.
        trained: if true, the weights stay as they are, and the network gets the features unscaled. ``fit``
            then learns only the thresholds, the masks and what is familiar.
        takes: "bags", "matrix" or "batch", for those three forms. By default, the first that works.
        epochs, min_steps, batch_size, max_instances, learning_rate, weight_decay: as in `AttentionMIL`.
        class_weight, standardize, seed, device, memory_budget: as for every `Learner`.

    >>> from torchmil.nn import BagPool
    >>> bags = [np.array([[0.1 * i], [5.0 * (i % 2)]]) for i in range(8)]
    >>> network = nn.Sequential(BagPool("max"), nn.Linear(1, 1))
    >>> NetworkLearner(network, learning_rate=0.05).fit(bags, [0, 1] * 4).predict(bags[:2]).tolist()
    [0, 1]
    """

    learns_outcomes = True

    network: nn.Module
    _: KW_ONLY
    trained: bool = False
    takes: str | None = None

    def training_options(self) -> frozenset[str]:
        return frozenset() if self.trained else super().training_options()

    @property
    def takes_raw_features(self) -> bool:  # type: ignore[override]
        return self.trained_ if "trained_" in vars(self) else self.trained

    def _fit(self, data: ScaledBags, y: Tensor, groups: np.ndarray | None) -> Tensor | None:
        if not isinstance(self.network, nn.Module):
            raise InputError(f"network must be a torch module, got {self.network!r:.60}")
        self.trained_ = bool(self.trained)
        self.takes_ = self._find_form(data)
        with seeded(self.seed):  # which the network's own dropout draws from
            if not self.trained:
                return super()._fit(data, y, groups)
        self._build_children(None)
        return None

    def _find_form(self, data: ScaledBags) -> str:
        """The first way of calling the network that gives a row of logits for each bag."""
        if self.takes is not None:
            check_choice("takes", self.takes, _FORMS)
        trial = Bags.from_packed(torch.ones(12, data.width, device=data.device), [5, 7])
        faults = []
        for form in _FORMS if self.takes is None else [self.takes]:
            try:
                self._adapted(form).to(data.device, torch.float32).eval()(trial)
                return form
            except Exception as error:  # a network raises every kind of error on an input that it cannot take
                if is_out_of_memory(error):
                    raise
                faults.append(f"given {_FORMS[form]}: {one_line(error)}")
        raise InputError(f"the network must take bags of {data.width} features; {'; '.join(faults)}")

    def _adapted(self, form: str) -> "_Adapter":
        return _Adapter(copy.deepcopy(self.network), form, len(self.fallback_), self.learned_.tolist())

    def _network(self, state: dict[str, Tensor] | None) -> nn.Module:
        return self._adapted(self.takes_).train()

    def _floats_per_instance(self) -> int:
        return self.n_features_in_ + 2048

    def _prepared(self, bags: Bags) -> Bags:
        return bags if self.trained_ else super()._prepared(bags)

    def _score_instances(self, bags: Bags) -> Tensor:
        if self._explains():
            return super()._score_instances(bags)
        return self.task.activate(self.network_.of_singles(self._prepared(bags)))

    def _predict_and_score(self, bags: Bags) -> tuple[Tensor, Tensor]:
        if self._explains():
            return super()._predict_and_score(bags)
        return self._predict(bags), self._score_instances(bags)

    def _explains(self) -> bool:
        return self.takes_ == "bags" and hasattr(self.network, "explain") and not self.task.signed


class _Adapter(nn.Module):
    """Calls a network in its own form, and gives the logits of the terms that can be learned."""

    def __init__(self, inner: nn.Module, form: str, terms: int, learned: list[int]) -> None:
        super().__init__()
        self.inner = inner
        self.form = form
        self.terms = terms
        self.learned = learned
        self.bias = nn.Parameter(torch.zeros(len(learned), device="cpu"))

    def _call(self, given: object) -> Tensor:
        found = self.inner(given)
        return found[0] if isinstance(found, tuple | list) else found

    def _columns(self, logits: Tensor, rows: int) -> Tensor:
        width = logits.numel() // rows
        if logits.shape[0] != rows or not (width == self.terms or (width, self.terms) == (2, 1)):
            raise InputError(
                f"it gave {logits.numel()} values for {rows} bags, and not {self.terms} logits for each bag"
            )
        logits = logits.reshape(rows, width).float()
        return (logits if width == self.terms else logits.diff(dim=1))[:, self.learned] + self.bias

    def forward(self, bags: Bags, generator: torch.Generator | None = None) -> Tensor:
        if self.form == "bags":
            return self._columns(self._call(bags), bags.sizes.shape[0])
        matrices = [bags.instances] if torch.compiler.is_compiling() else list(bags)
        found = [self._call(each if self.form == "matrix" else each[None]) for each in matrices]
        return torch.cat([self._columns(logits[None], 1) for logits in found])

    def of_singles(self, bags: Bags) -> Tensor:
        """The logits of each instance as a bag of one."""
        if self.form == "bags":
            return self(bags.singles())
        singles = bags.instances[:, None] if self.form == "matrix" else bags.instances[:, None, None]
        return self._columns(torch.vmap(self._call)(singles), singles.shape[0])

    def explain(self, bags: Bags) -> tuple[Tensor, Tensor]:
        logits, evidence = self.inner.explain(bags)  # type: ignore[operator]
        return self._columns(logits, logits.shape[0]), self._columns(evidence, evidence.shape[0])
