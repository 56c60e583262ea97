"""The hparams in which the runs of a sweep differ."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from brain_core.redaction import is_secret
from brain_core.trees import leaves

_MOST_KEYS = 8


def differing_hparams(folders: Sequence[Path]) -> dict[str, list[str]]:
    """Each run's value, by dotted key. Keys that repeat an earlier one, or name the run's folder, are left out."""
    records = [_read(folder / "hyperparams.yaml") for folder in folders]
    columns: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for record in records for key in record):
        values = [record.get(key, "") for record in records]
        known = [(value, record) for value, record in zip(values, records, strict=True) if record]
        is_in_folder = all(value.startswith(record.get("output_folder", "\0")) for value, record in known)
        if len({value for value, _ in known}) > 1 and not is_in_folder and values not in columns.values():
            columns[key] = values
    return dict(list(columns.items())[:_MOST_KEYS])


def _read(path: Path) -> dict[str, str]:
    """The record's values as they are written. Nothing is built, and a run without a readable record has none."""
    import yaml

    try:
        record = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError):
        return {}
    found = ((address, value) for address, value in leaves(record, depth=4) if address)
    return {".".join(map(str, address)): value for address, value in found if not is_secret(str(address[-1]), value)}
