"""What `test` and `bench` measured, kept in the cache under the fingerprint of each patch's diff.

An edited patch has another fingerprint, so it has no record until it is measured again.
"""

import json
from typing import Any

from patchstack import storage

FORMAT = 1


def save(kind: str, fingerprint: str, setting: str, record: dict[str, Any]) -> None:
    """Keep the newest record of this `kind` for each `setting`, such as a pin and a device."""
    path = storage.cache_dir("records", kind, fingerprint) / f"{storage.key_of(setting)}.json"
    storage.write_whole(path, json.dumps({"format": FORMAT, **record}, indent=2).encode())


def load(kind: str, fingerprint: str) -> list[dict[str, Any]]:
    paths = sorted((storage.cache_dir("records", kind) / fingerprint).glob("*.json"))
    records = (json.loads(path.read_bytes()) for path in paths)
    return [record for record in records if record.get("format") == FORMAT]
