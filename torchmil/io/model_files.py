"""The container of models and shards: one safetensors file, with a versioned, checksummed JSON record."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from torchmil.core.errors import MAX_HEADER_BYTES, InputError, one_line
from torchmil.io.files import PathLike, write_bytes
from torchmil.io.migrations import FORMAT_VERSION, Record, migrate
from torchmil.version import __version__

_KEY = "torchmil"  # a single key, since safetensors writes several in random order
_PRIVATE = ("patients", "signatures_", "learner.signatures_")


def to_json(value: object) -> str:
    """Canonical JSON, with NumPy's scalars and arrays as plain values."""

    def plain(item: object) -> Any:
        if isinstance(item, np.generic | np.ndarray):
            return item.tolist()
        raise InputError(f"a setting of type {type(item).__name__} cannot be saved")

    return json.dumps(value, sort_keys=True, default=plain)


def json_tensor(value: object) -> Tensor:
    """`to_json` as uint8, which a ``state_dict`` can hold."""
    return torch.frombuffer(bytearray(to_json(value).encode()), dtype=torch.uint8)


def within(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors whose names have that prefix, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def checksum(record: Record, tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of a record and of the names, types, shapes and bytes of some tensors."""
    digest = hashlib.sha256(to_json(record).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}".encode())
        if tensor.numel():
            values = tensor.detach().cpu().reshape(-1)
            values = (
                values if values.stride() == (1,) else values.clone(memory_format=torch.contiguous_format)
            )
            digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _without_checksum(record: Record) -> Record:
    return {name: value for name, value in record.items() if name != "sha256"}


def write_file(path: PathLike, kind: str, record: Record, tensors: Mapping[str, Tensor]) -> str:
    """Write atomically, and return the checksum. safetensors rejects views, so each tensor is cloned."""
    clones = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    record = {**record, "kind": kind, "format_version": FORMAT_VERSION, "written_by": __version__}
    record = json.loads(to_json(_without_checksum(record)))
    record["sha256"] = checksum(record, clones)
    write_bytes(path, save(clones, {_KEY: to_json(record)}))
    return record["sha256"]


def private_file(model: PathLike) -> Path:
    """Where a model's record of its training inputs lies."""
    return Path(f"{Path(model).resolve()}.private")


def write_model_file(path: PathLike, kind: str, record: Record, tensors: Mapping[str, Tensor]) -> None:
    """As `write_file`. What could recognise a training input or patient goes into the `private_file`."""
    private = {name: tensor for name, tensor in tensors.items() if name in _PRIVATE}
    shared = {name: tensor for name, tensor in tensors.items() if name not in _PRIVATE}
    check_private_file(path)
    written = write_file(path, kind, record, shared)
    if private and Path(path).is_file():  # and no pipe
        write_file(private_file(path), "private", {"model": written}, private)


def check_private_file(model: PathLike) -> None:
    """Refuse to write a model if something else has the name of its `private_file`."""
    if private_file(model).exists() and _read_private(model) is None:
        raise InputError(
            f"{private_file(model)}: is not the record of a model, and would be replaced; move it"
        )


def read_model_file(path: PathLike) -> tuple[Record, dict[str, Tensor]]:
    """What `write_model_file` wrote, with the private tensors if that very model's are beside it."""
    record, tensors = read_file(path, "annotator", "learner")
    about, private = _read_private(path) or ({}, {})
    return record, tensors | (private if private and about["model"] == record["sha256"] else {})


def _read_private(model: PathLike) -> tuple[Record, dict[str, Tensor]] | None:
    try:
        return read_file(private_file(model), "private")
    except InputError:
        return None


def read_file(path: PathLike, *kinds: str) -> tuple[Record, dict[str, Tensor]]:
    """The record and the tensors of a file of one of ``kinds``, checked and in the current format."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(9)
        if start[8:] != b"{":
            raise InputError(f"{path}: not a torchmil file, or a damaged one: it has no safetensors header")
        if int.from_bytes(start[:8], "little") > MAX_HEADER_BYTES:
            raise InputError(f"{path}: damaged: its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        with safe_open(Path(path), "pt") as archive:
            text = (archive.metadata() or {}).get(_KEY)
            if text is None:
                raise InputError(f"{path}: a safetensors file, but not one that torchmil wrote")
            record = json.loads(text)
            check_version(path, record["format_version"])
            # Copies: a mapped tensor would change, or crash the process, if its file did.
            tensors = {name: archive.get_tensor(name).clone() for name in archive.keys()}  # noqa: SIM118
        if record["sha256"] != checksum(_without_checksum(record), tensors):
            raise InputError(f"{path}: damaged or edited: the contents do not match their checksum")
        migrate(record, tensors)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot read: {error.strerror or error}") from error
    except (SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{path}: truncated or damaged: {one_line(error)}") from error
    if record.get("kind") not in kinds:
        raise InputError(f"{path}: this file is of the kind {record.get('kind')!r}, not {' or '.join(kinds)}")
    return record, tensors


def check_version(path: PathLike, version: int) -> None:
    """Refuse a format that is newer than this release."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: written by a newer torchmil, in format version {version}; "
            f"this one reads up to version {FORMAT_VERSION}. Upgrade torchmil"
        )
