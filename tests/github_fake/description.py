"""Holding requests and replies against GitHub's OpenAPI description, which npm fetches once."""

import functools
import hashlib
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from jsonschema.validators import extend
from openapi_schema_validator import OAS30Validator
from platformdirs import user_cache_path

from patchstack.storage import write_whole

PACKAGE = "@octokit/openapi@24.0.0"
MEMBER = "package/generated/api.github.com.json"
SHA256 = "711f6171fc1095c572ee485dfaffd85888b890e19648dba786ebb7dc2fd157c2"
# Taken at import: tests then move HOME, where npm's settings are.
CACHED = user_cache_path("patchstack-tests") / f"{SHA256}.json"
ENVIRONMENT = dict(os.environ)


def _enum(validator, values, instance, schema):
    """GitHub marks an enum `nullable` without listing null in it."""
    allowed = [*values, None] if schema.get("nullable") else values
    return OAS30Validator.VALIDATORS["enum"](validator, allowed, instance, schema)


Validator = extend(OAS30Validator, {"enum": _enum})


def _download():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["npm", "pack", "--silent", PACKAGE], cwd=folder, env=ENVIRONMENT, check=True, timeout=120)
        with tarfile.open(next(Path(folder).glob("*.tgz"))) as tar:
            data = next(tar.extractfile(member).read() for member in tar if member.name == MEMBER)
    assert hashlib.sha256(data).hexdigest() == SHA256
    CACHED.parent.mkdir(parents=True, exist_ok=True)
    write_whole(CACHED, data)


@functools.cache
def load():
    """The description, or None where it is not cached and there is no npm."""
    if not CACHED.exists():
        if not shutil.which("npm"):
            return None
        _download()
    return Description(json.loads(CACHED.read_bytes()))


def _shape(value):
    if isinstance(value, dict):
        return tuple((key, item if key in ("state", "conclusion") else _shape(item)) for key, item in value.items())
    return frozenset(map(_shape, value[:5])) if isinstance(value, list) else type(value)


class Description:
    def __init__(self, document):
        self.document = document
        # GitHub sends null here once the fork is deleted, which its description leaves out.
        for name in ("pull-request", "pull-request-simple"):
            head = document["components"]["schemas"][name]["properties"]["head"]["properties"]
            head["repo"] = {"$ref": "#/components/schemas/nullable-repository"}
        self._checked = set()

    def _follow(self, node):
        if "$ref" not in node:
            return node
        return functools.reduce(dict.__getitem__, node["$ref"].split("/")[1:], self.document)

    def _validate(self, value, schema):
        # Only the messages: an error itself prints the whole description.
        validator = Validator({**schema, "components": self.document["components"]})
        problems = [f"{error.json_path}: {error.message[:200]}" for error in validator.iter_errors(value)]
        assert not problems, problems

    def check(self, exchange):
        """Raise unless GitHub describes this request and this reply. Of a list, the first five items count."""
        operation = self.document["paths"][exchange.template][exchange.verb.lower()]
        known = {p["name"]: p["schema"] for p in map(self._follow, operation.get("parameters", []))}
        for name, value in exchange.query.items():
            assert name in known, f"{exchange.template} has no parameter {name}"
            self._validate(int(value) if known[name]["type"] == "integer" else value, known[name])
        key = exchange.verb, exchange.template, exchange.status, _shape(exchange.request), _shape(exchange.reply)
        if key in self._checked:
            return
        if exchange.request is not None:
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            assert exchange.request.keys() <= schema["properties"].keys()
            self._validate(exchange.request, schema)
        if exchange.status in (401, 404):  # Any route may answer so; the description lists that on few.
            schema = {"$ref": "#/components/schemas/basic-error"}
        else:
            schema = self._follow(operation["responses"][str(exchange.status)])["content"]["application/json"]["schema"]
        self._validate(exchange.reply[:5] if isinstance(exchange.reply, list) else exchange.reply, schema)
        self._checked.add(key)
