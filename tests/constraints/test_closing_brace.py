"""In the fixed layout, nothing but the closing brace can follow an object's last field."""

import numpy as np

import unspool
from unspool.backends import from_function


class Bytes:
    def encode(self, text):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode(errors="replace")


def test_the_brace_after_the_last_field_is_forced():
    fields = {"a": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": ["a"], "additionalProperties": False}
    with unspool.load(from_function(lambda tokens: np.zeros(256), 256), tokenizer=Bytes()) as engine:
        result = engine.generate("x", constraint=unspool.JsonSchema(schema, whitespace=False), max_tokens=20)
    assert result.text == '{"a": false}'
    assert [entry["source"] for entry in result.trace].count("sampled") == 1
