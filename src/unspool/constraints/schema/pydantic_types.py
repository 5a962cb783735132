"""The JSON Schema of a pydantic type, with what pydantic checks but leaves out of its own schema."""

import re
from decimal import Decimal
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from unspool.constraints.patterns.characters import Dialects
from unspool.constraints.schema.formats import IPV4, LOCAL_DATE_TIME, LOCAL_TIME
from unspool.constraints.schema.rules import PYDANTIC_BOUNDS
from unspool.errors import InputError, warn

_LABELS = r"([a-zA-Z0-9]+(-[a-zA-Z0-9]+)*\.)"
# EmailStr wants a top-level domain, and limits the lengths.
_EMAIL = r"^(?!.{255})[^@]{1,64}@([a-zA-Z0-9]{1,30}(-[a-zA-Z0-9]{1,15}){0,2}\.)+[a-zA-Z]{2,24}$"
# A URL parser reads a host that ends in a number as an address, and "xn--" as Punycode.
_AUTHORITY = rf"({_LABELS}*[a-zA-Z][a-zA-Z0-9]*(-[a-zA-Z0-9]+)*|{IPV4})(:[1-5]?[0-9]{{1,4}})?([/?#].*)?"
_WHOLE = r"(0|[1-9][0-9]*)"
_KEYS = {"integer": rf"^-?{_WHOLE}$", "number": rf"^-?{_WHOLE}(\.[0-9]+)?$", "boolean": "^(true|false)$"}
_TIMES = ("date", "time", "datetime", "timedelta")
_DECIMAL_TEXT = {"type": "string", "pattern": _KEYS["number"]}


def describe(kind: Any) -> tuple[Any, dict[str, Any], Dialects]:
    """The type's adapter, its schema, and the dialects of its patterns."""
    try:
        adapter = pydantic.TypeAdapter(kind)
        schema = adapter.json_schema(schema_generator=_Generator)
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise InputError(f"pydantic cannot describe {kind!r} as a JSON Schema: {error}") from None
    # pydantic would drop further keys, so writing them would only cost tokens.
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    # pydantic's regexes are Rust's, unless some field has asked for Python's.
    uses_re = re.search(r"'python-re'|re\.compile\(", repr(adapter.core_schema))
    return adapter, schema, ("rust", "python") if uses_re else ("rust",)


class _Generator(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        described = super().generate_inner(schema)
        if described.get("format") == "email":
            described.setdefault("pattern", _EMAIL)
        if schema.get("type") in _TIMES and any(schema.get(name) is not None for name in (*PYDANTIC_BOUNDS, "now_op")):
            warn(f"in this schema, a request fails if its finished value breaks the bounds on a {schema['type']}")
        _complete_bounds(described)
        return described

    def chain_schema(self, schema: Any) -> JsonSchemaValue:
        """After a validator or on a union, a pattern is a further step, and pydantic describes only the first."""
        described = super().chain_schema(schema)
        for step in schema["steps"][1:]:
            if (pattern := step.get("schema", step).get("pattern")) is None:
                continue
            text = {"pattern": getattr(pattern, "pattern", pattern)}
            # The step rejects a union's other members.
            if not described or any(option.get("type") == "string" for option in described.get("anyOf", ())):
                text["type"] = "string"
            described = {"allOf": [described, text]} if described.keys() & {"pattern", "$ref"} else described | text
        return described

    def url_schema(self, schema: Any) -> JsonSchemaValue:
        schemes = schema.get("allowed_schemes")
        forms = [
            "file:///.*" if scheme == "file" else f"{re.escape(scheme)}://{_AUTHORITY}" for scheme in schemes or ()
        ]
        anything = [rf"(?!file:)[a-z][a-z0-9+.-]*://{_AUTHORITY}", "(file:///|mailto:|tel:|urn:|data:)([^/].*)?"]
        if schemes:
            return super().url_schema(schema) | {"pattern": f"^({'|'.join(forms)})$"}
        return super().url_schema(schema) | {"anyOf": [{"pattern": f"^{form}$"} for form in anything]}

    def datetime_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_or_without_zone(super().datetime_schema(schema), LOCAL_DATE_TIME, schema)

    def time_schema(self, schema: Any) -> JsonSchemaValue:
        return _with_or_without_zone(super().time_schema(schema), LOCAL_TIME, schema)

    def decimal_schema(self, schema: Any) -> JsonSchemaValue:
        """Bounds can be kept only on a number, so a string is offered only where there are none."""
        number: JsonSchemaValue = {"type": "number"}
        number |= {name: float(schema[key]) for key, name in PYDANTIC_BOUNDS.items() if schema.get(key) is not None}
        number |= _digit_limits(schema.get("max_digits"), schema.get("decimal_places"))
        return number if len(number) > 1 else {"anyOf": [number, dict(_DECIMAL_TEXT)]}

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().dict_schema(schema)
        if "patternProperties" in described:
            described.setdefault("additionalProperties", False)
        elif "keys_schema" in schema:
            keys = self.generate_inner(schema["keys_schema"])
            keys = self.get_schema_from_definitions(keys["$ref"]) or {} if "$ref" in keys else keys
            if keys.get("type") == "integer" and "enum" in keys:
                described["propertyNames"] = {"enum": [str(key) for key in keys["enum"]]}
            elif isinstance(kind := keys.get("type"), str) and kind in _KEYS:
                described["propertyNames"] = {"pattern": _KEYS[kind]}
                if keys.keys() & {*PYDANTIC_BOUNDS, *PYDANTIC_BOUNDS.values(), "multipleOf"}:
                    warn("in this schema, a request fails if its finished value breaks the bounds on a dict's keys")
        return described

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        """The tag is needed even where it has a default."""
        described = super().tagged_union_schema(schema)
        if "discriminator" in described:
            described["required"] = [described["discriminator"]["propertyName"]]
        return described


def _with_or_without_zone(zoned: JsonSchemaValue, local: str, schema: Any) -> JsonSchemaValue:
    """JSON Schema's formats demand a time zone. pydantic does so only where it is told to."""
    if (demand := schema.get("tz_constraint")) is None:
        return zoned | {"format": f"iso-{zoned['format']}"}
    return {"type": "string", "pattern": f"^{local}$"} if demand == "naive" else zoned


def _complete_bounds(described: JsonSchemaValue) -> None:
    """On a union or after a validator, pydantic writes each bound in one form, whatever the type that it applies to."""
    for end in "min", "max":
        if f"{end}Length" in described and described.get("type") != "string":
            described.setdefault(f"{end}Items", described[f"{end}Length"])
            described.setdefault(f"{end}Properties", described[f"{end}Length"])
    bounds = described.keys() & {*PYDANTIC_BOUNDS, "max_digits", "decimal_places"}
    if bounds & {"max_digits", "decimal_places"}:
        # The two come one at a time, and limit the digits before the point together, so the first must stay.
        digits = _digit_limits(described.get("max_digits"), described.get("decimal_places"))
        if digits not in described.setdefault("allOf", []):
            described["allOf"].append(digits)
    if bounds and _DECIMAL_TEXT in described.get("anyOf", ()):
        described["anyOf"] = [option for option in described["anyOf"] if option != _DECIMAL_TEXT]


def _digit_limits(digits: int | None, places: int | None) -> JsonSchemaValue:
    if places is not None:
        return {"allOf": [_digits(digits, places)]}
    return {} if digits is None else {"anyOf": [_digits(digits, places) for places in range(max(digits, 1))]}


def _digits(digits: int | None, places: int) -> JsonSchemaValue:
    described: JsonSchemaValue = {"multipleOf": float(Decimal(10) ** -places)}
    if digits is not None:
        edge = 10 ** max(digits - places, 0)
        described |= {"exclusiveMinimum": -edge, "exclusiveMaximum": edge}
        if digits <= places:  # pydantic counts a lone 0 as a digit before the point.
            described["not"] = {"const": 0}
    return described
