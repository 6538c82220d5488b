"""The words that go with a picture."""

from typing import NamedTuple


class Caption(NamedTuple):
    """An input's name, its terms, every term's confidence, and whether it is unlike the training inputs."""

    name: str
    terms: list[str]
    scores: dict[str, float]
    unfamiliar: bool

    def column(self, term: str) -> int:
        if term not in self.scores:
            raise KeyError(f"{term!r} is not one of the model's terms")
        return list(self.scores).index(term)


def shorten(text: str) -> str:
    """One line of at most 40 characters."""
    text = " ".join(text.split())
    return text if len(text) <= 40 else text[:39] + "…"
