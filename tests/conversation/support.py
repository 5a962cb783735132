"""A small tokenizer that can take any template's markers, and a model that follows a script or babbles."""

import functools
import json
import re

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import unspool
from tests.support.models import ToyBackend

HELLO = [{"role": "user", "content": "Hello"}]
END = "<|endoftext|>"
_WORDS = r" ?\p{L}+|[^\r\n\p{L}\p{N}]\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CORPUS = """Let me think about the weather in Oslo.\n\nIt is sunny, so I answer now.
<tool_call>\n{"name": "note", "arguments": {"text": "a", "count": 42, "tags": ["b", "c"], "done": true}}\n</tool_call>
<function=note>\n<parameter=text>\nvalue.\n</parameter>\n</function>\n<think>\n\n</think>\n\n{"city": "Oslo"}}
[note(text='a', tags=['b'], inner={"x": None}), ping()] call:note{count:1,tags:[2]} <arg_key>k</arg_key>\n
"""
_MARKER = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|\[/?[A-Z_]{4,}\]|<end_of_\w+>")
_TAG = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


@functools.cache
def _base():
    """As in Llama 3 and Qwen, punctuation merges across the seams of a call."""
    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, special_tokens=[END], show_progress=False)
    tokenizer.train_from_iterator([_CORPUS], trainer)
    return tokenizer.to_str()


def tokenizer_for(source, tags="added"):
    """Tags such as <think> are "added" tokens, "special" ones, or mere "text"."""
    tokenizer = Tokenizer.from_str(_base())
    tokenizer.add_special_tokens(sorted(set(_MARKER.findall(source))))
    names = sorted(set(_TAG.findall(source))) if tags != "text" else []
    tokenizer.add_tokens([AddedToken(name, special=tags == "special", normalized=False) for name in names])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, bos_token=END, chat_template=source)


class Actor(ToyBackend):
    """Prefers the next token of `line`, and else the text that is left of it. Where it has no line, it babbles."""

    def __init__(self, tokenizer):
        super().__init__(len(tokenizer), speculates=True)
        self.line, self.prompt_length = None, 0
        self.eager = list(tokenizer.added_tokens_decoder)
        """The markers, which a babbling model should meet often."""

    def forward(self, feeds):
        self.prompt_length = feeds[0].prompt_length
        self.prompt = (feeds[0].state.tokens + list(feeds[0].tokens))[: self.prompt_length]
        self.feeds.clear()
        return super().forward(feeds)

    def logits(self, tokens, context=None):
        row, said = super().logits(tokens[-6:]), list(tokens[self.prompt_length :])
        if self.line is None:
            row[self.eager] += np.float32(2)
        elif said == self.line[: len(said)]:
            row[(self.line[len(said) :] or [0])[0]] = 100
        return row


class Stage:
    """An engine on one template, beside transformers' tokenizer for the same."""

    def __init__(self, source, tags="added"):
        self.reference = tokenizer_for(source, tags)
        self.model = Actor(self.reference)
        self.engine = unspool.load(self.model, tokenizer=self.reference, defaults="none")

    def say(self, text, messages=HELLO, **options):
        """What the engine makes of a model that wants to write `text`, after checking that a stream agrees."""
        self.model.line = None if text is None else self.reference.encode(text, add_special_tokens=False)
        self.engine.clear_cache()
        chunks = list(self.engine.stream(messages, **{"max_tokens": 900, "speculate": False} | options))
        assert_chunks_join(chunks)
        return chunks[-1].result

    def prompt(self, messages=HELLO, **options):
        return self.engine.decode(self.engine.encode(messages, **options), control=True)


def assert_chunks_join(chunks):
    for index, candidate in enumerate(chunks[-1].result.candidates):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert [token for chunk in own for token in chunk.tokens] == candidate.tokens
        for field in ("text", "content", "reasoning"):
            assert "".join(getattr(chunk, field) or "" for chunk in own) == (getattr(candidate, field) or ""), field
        calls = []
        for piece in (piece for chunk in own for piece in chunk.tool_calls or ()):
            if "id" in piece:
                calls.append({"id": piece["id"], "type": piece["type"], "function": dict(piece["function"])})
            else:
                calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
        assert calls == (candidate.tool_calls or [])


def calls_of(result):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in result.tool_calls or ()]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}
