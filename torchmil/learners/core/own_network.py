"""A user's own network as a learner."""

import copy
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.errors import InputError, check_choice, one_line
from torchmil.learners.core.neural import NeuralLearner
from torchmil.learners.core.scaling import ScaledBags
from torchmil.runtime import is_out_of_memory, seeded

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
        return self.takes_ == "bags" and hasattr(self.network, "explain") and not self.task.is_outcome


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
