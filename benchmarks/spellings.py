"""Other spellings of a JSON value, and a scripted model that wants to write one."""

import json
import re

import numpy as np

import unspool
from unspool.backends import from_function

_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_CHARACTER = re.compile(r"\\u....|\\.|.", re.DOTALL)


def tight(value, schema, rng):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def indented(value, schema, rng):
    return json.dumps(value, ensure_ascii=False, indent=rng.choice([2, 4, "\t"]))


def escaped(value, schema, rng):
    """With all beyond ASCII and every slash escaped, and now and then a plain letter, in keys too."""

    def character(found):
        if found[0] == "/":
            return "\\/"
        if len(found[0]) == 1 and rng.random() < 0.03:
            return "\\u" + format(ord(found[0]), rng.choice(["04x", "04X"]))
        return found[0]

    return _STRING.sub(lambda string: f'"{_CHARACTER.sub(character, string[0][1:-1])}"', json.dumps(value))


def moved(value, schema, rng):
    """With each key that the schema requires nowhere at a random place in its object."""
    required = set(required_names(schema))

    def move(part):
        if isinstance(part, list):
            return [move(item) for item in part]
        if not isinstance(part, dict):
            return part
        keys = [key for key in part if key in required]
        for key in (key for key in part if key not in required):
            keys.insert(rng.randint(0, len(keys)), key)
        return {key: move(part[key]) for key in keys}

    return json.dumps(move(value), ensure_ascii=False)


SPELLINGS = {"tight": tight, "indented": indented, "escaped": escaped, "optional keys moved": moved}


def required_names(schema):
    if isinstance(schema, dict) and isinstance(schema.get("required"), list):
        yield from (name for name in schema["required"] if isinstance(name, str))
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from required_names(part)


class Scripted:
    """An engine whose model prefers the next token of a text while it is on it, and else the end token."""

    def __init__(self, tokenizer, vocab_size, end_token):
        self._line, self._size, self._end = [], vocab_size, end_token
        self._prompt = [end_token]
        model = from_function(self._logits, vocab_size=vocab_size)
        self.engine = unspool.load(model, tokenizer=tokenizer, eos_tokens=[end_token])

    def wants(self, text, prompt=None, **options):
        self._line = self.engine.tokenizer.encode(text)
        prompt = prompt or [self._end]
        self._prompt = self.engine.encode(prompt, **options)
        self.engine.clear_cache()
        return self.engine.generate(prompt, **options)

    def _logits(self, tokens):
        said = list(tokens[len(self._prompt) :])
        row = np.zeros(self._size, np.float32)
        row[self._end] = 10
        if said == self._line[: len(said)] != self._line:
            row[self._line[len(said)]] = 30
        return row
