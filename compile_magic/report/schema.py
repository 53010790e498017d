"""The report's JSON Schema and its validator, both derived from the classes in ``model``.

``python -m compile_magic.report.schema`` rewrites ``schema.json``.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from compile_magic.report.model import SCHEMA_VERSION, Report

SCHEMA_PATH = Path(__file__).with_name("schema.json")


class _NoFieldTitles(GenerateJsonSchema):
    """Generates a schema with no field titles, which would become named aliases in TypeScript."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _adapter(config: ConfigDict) -> TypeAdapter[tuple[Report]]:
    # Pydantic refuses a config for a plain dataclass, but hands a container's down to it.
    return TypeAdapter(tuple[Report], config=config)


@functools.cache
def _validator() -> TypeAdapter[tuple[Report]]:
    return _adapter(ConfigDict(strict=True, allow_inf_nan=False))


def validate(data: object) -> Report:
    """Build a report from JSON data, or raise pydantic's ``ValidationError``.

    Each error's location starts with a 0 that is no part of the report.
    """
    # Strict mode takes an object for a dataclass only from JSON text.
    return _validator().validate_json(json.dumps([data]))[0]


def json_schema() -> dict[str, Any]:
    """Return the schema. A field that has a default may be absent, as in an older report."""
    adapter = _adapter(ConfigDict(use_attribute_docstrings=True))
    definitions = adapter.json_schema(schema_generator=_NoFieldTitles)["$defs"]
    report = definitions.pop("Report")
    report["properties"]["schema_version"] = {"const": SCHEMA_VERSION, "type": "integer"}
    report["required"].insert(0, "schema_version")
    return {"$schema": _NoFieldTitles.schema_dialect, **report, "$defs": definitions}


if __name__ == "__main__":
    text = json.dumps(json_schema(), indent=2, ensure_ascii=False)
    SCHEMA_PATH.write_text(text + "\n", encoding="utf-8")
