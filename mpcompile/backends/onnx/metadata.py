"""The provenance metadata of an exported model, stored as one `metadata_props` entry for each field."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, JsonValue

FORMAT = 2
"""The format version, incremented when a field is removed or changes its meaning. Readers ignore unknown fields."""
_READABLE_FORMATS = ("1", "2")
_PREFIX = "mpcompile."


def hash_sources(source: str, imports: Mapping[str, str]) -> dict[str, Any]:
    """Returns the fields `source_sha256` and `imports_sha256` for the texts `source` and `imports`."""

    def hash_text(text: str) -> str:
        return hashlib.sha256(text.encode()).hexdigest()

    return {"source_sha256": hash_text(source), "imports_sha256": {name: hash_text(x) for name, x in imports.items()}}


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Input(_Record):
    name: str
    role: Literal["input", "edges", "batch", "num_graphs", "num_nodes", "eigenvectors", "eigenvalues", "seed"]
    dtype: str
    shape: list[int | str]
    kind: Literal["plain", "point", "vector", "eigenvector"] = "plain"


class Symmetry(_Record):
    proved: list[str]
    waived: list[str]
    """The codes of the suppressed errors. If there are any, no property is proved."""


class Metadata(_Record):
    format: int = FORMAT
    version: str
    """The version of mpcompile that exported the model."""
    model: str
    target: str
    precision: str
    source_sha256: str
    """The hexadecimal SHA-256 digest of the spec's text in UTF-8."""
    imports_sha256: dict[str, str]
    """The digest of each file that the spec imports, except those of the standard library."""
    source: str | None = None
    imports: dict[str, str] | None = None
    """The texts of the spec and its imports: always in format 1, and only with `include_source=True` in format 2."""
    hyperparameters: dict[str, JsonValue]
    inputs: list[Input]
    symmetry: Symmetry

    def to_properties(self) -> dict[str, str]:
        """Returns the `metadata_props` entries. A string field is stored as it is, and any other field as JSON."""
        fields = {name: x for name, x in json.loads(self.model_dump_json()).items() if x is not None}
        return {_PREFIX + name: x if isinstance(x, str) else json.dumps(x) for name, x in fields.items()}

    @classmethod
    def from_properties(cls, properties: Mapping[str, str]) -> "Metadata":
        """Parses the `metadata_props` entries `properties`. Raises a `ValueError` if they have no readable format."""
        stored_format = properties.get(f"{_PREFIX}format")
        if stored_format not in _READABLE_FORMATS:
            problem = f"has metadata in format {stored_format}" if stored_format else "has no metadata from mpcompile"
            formats = " and ".join(_READABLE_FORMATS)
            raise ValueError(f"the model {problem}; this version of mpcompile reads formats {formats}")
        texts = {name: properties[_PREFIX + name] for name in cls.model_fields if _PREFIX + name in properties}
        is_text = {name: field.annotation in (str, str | None) for name, field in cls.model_fields.items()}
        fields: dict[str, Any] = {name: x if is_text[name] else json.loads(x) for name, x in texts.items()}
        if stored_format == "1" and "source" in fields:
            fields |= hash_sources(fields["source"], fields.get("imports", {}))
        return cls.model_validate(fields)
