"""The words that go with a picture."""

from typing import Any, NamedTuple

from torchmil.colors import HEAT, SIGNED, Color

NO_CALL_TEXT = "no call: blank, or unlike the training data"


class Caption(NamedTuple):
    """An input's name, its terms, every term's confidence, and whether it is unlike the training inputs.

    ``answer`` is that of an outcome, as in an `Annotation`.
    """

    name: str
    terms: list[str]
    scores: dict[str, float]
    unfamiliar: bool
    answer: dict[str, Any] | None = None

    @property
    def ramp(self) -> tuple[Color, ...]:
        """The colours of its heat maps."""
        return SIGNED if self.answer else HEAT

    def column(self, term: str) -> int:
        if term not in self.scores:
            raise KeyError(f"{term!r} is not one of the model's terms")
        return list(self.scores).index(term)


def answer_text(answer: dict[str, Any]) -> str:
    """An outcome in a few words.

    >>> answer_text({"purity": 0.7123, "low": 0.5, "high": 0.9})
    'purity 0.712 (0.5 to 0.9)'
    """
    shown = {key: _short(value) for key, value in answer.items()}
    name = next(iter(shown))
    if answer[name] is None:
        return NO_CALL_TEXT
    if answer.get("risk_group") is None and answer.get("low") is None:
        return f"{shorten(name)} {shown[name]}"
    note = shown.get("risk_group") or f"{shown['low']} to {shown['high']}"
    return f"{shorten(name)} {shown[name]} ({note})"


def _short(value: Any) -> str:
    if not isinstance(value, float):
        return shorten(str(value))
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"


def shorten(text: str) -> str:
    """One line of at most 40 characters."""
    text = " ".join(text.split())
    return text if len(text) <= 40 else text[:39] + "…"
