"""Recognise the patients that a model was trained on, without keeping their ids."""

import hashlib
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from torchmil.io.labels.patients import id_columns, id_key
from torchmil.io.tables import header_key
from torchmil.sources import Labelled


class KnownPatients(NamedTuple):
    """Salted hashes of the training ids. They can confirm a guessed id, so they are private.

    Attributes:
        columns: the headers that the ids stood under, so that other tables' columns are recognised.
        digests: int64. The first is the salt.
    """

    columns: list[str]
    digests: np.ndarray

    @classmethod
    def of(cls, training: Labelled) -> "KnownPatients | None":
        """From the groups, and from the columns that name patients. None if there are neither."""
        found = _id_columns(training, ())
        ids = sorted({key for keys in found.values() for key in keys if key is not None})
        if not ids:
            return None
        salt = _digest("\n".join(ids), 0)  # the same fit writes the same file
        return cls(list(found), np.array([salt, *sorted(_digest(key, salt) for key in ids)], dtype=np.int64))

    def among(self, others: Labelled) -> tuple[int, str]:
        """How many of the others have a training id, and a phrase that counts those ids."""
        salt, *digests = self.digests.tolist()
        known = set(digests)
        for header, keys in _id_columns(others, self.columns).items():
            if shared := [key for key in keys if key is not None and _digest(key, salt) in known]:
                column = f" (by {header!r})" if header else ""
                return len(shared), f"{len(set(shared))} of the training patients or groups{column}"
        return 0, ""


def _id_columns(labelled: Labelled, headers: Collection[str]) -> dict[str, list[str | None]]:
    """The ids in each column that names patients, makes the bags or the groups, or has one of ``headers``."""
    labels = labelled.labels
    wanted = set(map(header_key, filter(None, headers)))
    groups = None if labelled.groups is None else list(map(id_key, labelled.groups.tolist()))
    found = {}
    patients = id_columns(labels.columns)[:1]
    for header in sorted(labels.columns, key=patients.__contains__, reverse=True):
        values = labels.columns[header]
        named = header in patients or header_key(header) in wanted or values == labels.images
        if named or groups is not None:
            keys = [id_key(str(value)) for value in values]
            if named or keys == groups:
                found[header] = keys
    return found if groups is None or groups in found.values() else found | {"": groups}


def _digest(text: str, salt: int) -> int:
    digest = hashlib.blake2b(f"{salt} {text}".encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)
