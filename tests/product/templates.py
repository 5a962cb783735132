"""Runs a chat and a loop of two calls through all three chat APIs, on every template in a folder.

    python -m tests.product.templates FOLDER [PART OF A NAME ...]

A scripted model writes each turn as transformers renders it. The templates come without tokenizers, so all that looks
like a marker becomes a token.
"""

import json
import re
import sys
import warnings
from collections import Counter
from os.path import commonprefix
from pathlib import Path

import anthropic
import openai

import unspool
from tests.conversation.support import END, Actor, tokenizer_for
from tests.server.conftest import MISFITS, served
from unspool.conversation.dialect import OWN_FORMAT
from unspool.conversation.dialects import dialect_of
from unspool.conversation.history import write_calls
from unspool.text.chat import ChatTemplate
from unspool.text.messages import THOUGHT_KEYS, Call

SYSTEM, QUESTION, ANSWER = "Be brief.", "Is it warm where Mara lives?", "Yes, it is warm."
STEPS = [("find_home", {"person": "Mara"}, "Mara lives in Lisbon."), ("get_weather", {"city": "Lisbon"}, "23 degrees")]
FUNCTIONS = [
    {
        "name": name,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {key: {"type": "string", "description": "A name."} for key in arguments},
            "required": list(arguments),
        },
    }
    for name, arguments, _ in STEPS
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
_ODD_MARKERS = re.compile(
    r"\[e~\[|\]~b\]|\]<\]minimax\[>\[|<SPECIAL_\d+>|<seed:[be]os>|<sep>|</assistant>|<｜[^<>\s{}]+｜>|<\|[^<>\s]+\|>"
)


class Model:
    def __init__(self, source):
        self.reference = tokenizer_for(source)
        chat = [{"role": "user", "content": QUESTION}, _assistant(ANSWER), {"role": "user", "content": QUESTION}]
        shown = self._render(chat, TOOLS) + self._render([chat[0], _assistant("", STEPS[0])], TOOLS)
        self.reference.add_tokens(sorted(set(_ODD_MARKERS.findall(source + shown))), special_tokens=True)
        self.actor = Actor(self.reference)
        self.engine = unspool.load(self.actor, tokenizer=self.reference, defaults="none")
        self.dialect = dialect_of(self.engine.tokenizer.template)

    def will_say(self, step, tools):
        """Its next turn is this step's call, or else the answer."""
        dialect = self.dialect
        if step and not (dialect.calls and dialect.prints_calls):
            content = write_calls([Call(step[0], json.dumps(step[1]))], dialect.calls or OWN_FORMAT)
            message = _assistant(str(content))
        else:
            message = _assistant("" if step else ANSWER, step)
        self.actor.turn = self._turn(message, tools)

    def _turn(self, message, tools):
        question = [{"role": "user", "content": QUESTION}]
        prompt = self._render(question, tools, add_generation_prompt=True).rpartition(QUESTION)[2]
        # Some templates take only one of these, or write an empty part for an empty content.
        spellings = [message, _without_thought(message), _without_content(message)]
        texts = [self._render([*question, each], tools).rpartition(QUESTION)[2] for each in spellings]
        texts = [text for text in texts if "Mara" in text or "Lisbon" in text or ANSWER in text]
        as_text = self._render([*question, _with_argument_text(message)], tools).rpartition(QUESTION)[2]
        whole = min(texts, key=len, default=as_text)
        if "<|tool_call_argument_begin|>" in whole:  # Kimi names the tool in the id.
            whole = whole.replace("call00000", f"functions.{message['tool_calls'][0]['function']['name']}:0")
        ids = [self.reference.encode(text, add_special_tokens=False) for text in (prompt, whole)]
        shared = self.reference.decode(commonprefix(ids))  # noqa: RUF071
        turn = whole.removeprefix(prompt if whole.startswith(prompt) else shared)
        turn = turn.removeprefix("<|CHATBOT_TOKEN|>")  # Command R+ adds instructions before that marker.
        if thought := self.dialect.thought:
            empty = rf"^\s*(?:{re.escape(thought.opening.strip())})?\s*{re.escape(thought.closing.strip())}"
            turn = re.sub(empty, "", turn)
        return turn

    def _render(self, messages, tools, **more):
        try:
            return self.reference.apply_chat_template(messages, tools, tokenize=False, **more)
        except Exception:  # Some templates were written for llama.cpp's Jinja, which is more lenient.
            names = dict.fromkeys(["bos_token", "eos_token"], END)
            return ChatTemplate(self.reference.chat_template, names, ()).sample(*messages, tools=tools or [], **more)

    def __enter__(self):
        """Where the prompt leaves a thought open, the model first closes it."""
        forward = self.actor.forward

        def scripted(feeds):
            prompt = (feeds[0].state.tokens + list(feeds[0].tokens))[: feeds[0].prompt_length]
            thought, line = self.dialect.thought, self.actor.turn
            if thought and thought.is_open_after(self.reference.decode(prompt[-40:])):
                line = "Hm." + thought.closing.rstrip() + line
            self.actor.line = self.reference.encode(line, add_special_tokens=False)
            return forward(feeds)

        self.actor.forward = scripted
        return self

    def __exit__(self, *error):
        self.engine.close()

    def check_prompt(self, texts):
        prompt = self.reference.decode(self.actor.prompt)
        places = [prompt.find(text) for text in texts]
        assert -1 not in places and places[1:] == sorted(places[1:]), f"{texts} are not all in {prompt[-700:]!r}"


def _assistant(content, step=None):
    message = {"role": "assistant", "content": content} | dict.fromkeys(THOUGHT_KEYS, "")
    if step:
        function = {"name": step[0], "arguments": step[1]}
        message["tool_calls"] = [{"id": "call00000", "type": "function", "function": function}]
    return message


def _without_content(message):
    return message | {"content": message["content"] or None}


def _without_thought(message):
    return {key: value for key, value in message.items() if key not in THOUGHT_KEYS}


def _with_argument_text(message):
    message = _without_thought(message)
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        message["tool_calls"] = [call | {"function": function}]
    return message


def chat_completions(server, tools):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    while True:
        asked = {"tools": TOOLS} if tools else {}
        message = server.client.chat.completions.create(model="m", messages=messages, **asked).choices[0].message
        calls = message.tool_calls or []
        result = yield message.content, [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        messages += [message.model_dump(), {"role": "tool", "tool_call_id": calls[0].id, "content": result}]


def responses(server, tools):
    items = [{"role": "user", "content": QUESTION}]
    while True:
        asked = {"tools": [{"type": "function", **function} for function in FUNCTIONS]} if tools else {}
        response = server.client.responses.create(model="m", instructions=SYSTEM, input=items, **asked)
        calls = [item for item in response.output if item.type == "function_call"]
        result = yield response.output_text, [(call.name, json.loads(call.arguments)) for call in calls]
        items += [item.model_dump(exclude_none=True) for item in response.output]
        items.append({"type": "function_call_output", "call_id": calls[0].call_id, "output": result})


def messages_api(server, tools):
    messages = [{"role": "user", "content": QUESTION}]
    listed = [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in FUNCTIONS]
    while True:
        asked = {"tools": listed} if tools else {}
        answer = server.anthropic.messages.create(model="m", max_tokens=900, system=SYSTEM, messages=messages, **asked)
        calls = [block for block in answer.content if block.type == "tool_use"]
        text = "".join(block.text for block in answer.content if block.type == "text")
        result = yield text, [(call.name, call.input) for call in calls]
        messages += [
            {"role": "assistant", "content": [block.model_dump(exclude_none=True) for block in answer.content]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": calls[0].id, "content": result}]},
        ]


def converse(model, server, api, steps):
    turns, result, shown = api(server, bool(steps)), None, [SYSTEM, QUESTION]
    for step in [*steps, None]:
        model.will_say(step, TOOLS if steps else None)
        content, calls = turns.send(result)
        model.check_prompt(shown)
        expected = ("", [step[:2]]) if step else (ANSWER, [])
        assert ((content or "").strip(), calls) == expected, f"{model.actor.turn!r} gave {content!r} and {calls}"
        if step:
            result = step[2]
            shown.append(result)


def try_template(source):
    """How its calls are written, or why it is refused."""
    with Model(source) as model, served(model.engine) as server, warnings.catch_warnings():
        warnings.simplefilter("ignore", unspool.errors.UnspoolWarning)
        try:
            for api in (chat_completions, responses, messages_api):
                converse(model, server, api, [])
                converse(model, server, api, STEPS)
        except (openai.BadRequestError, anthropic.BadRequestError) as refusal:
            return "refused", refusal.body.get("message", refusal.message)
        assert not MISFITS, MISFITS.pop()
        if model.dialect.calls:
            return "its own format", ""
        return "our format", "it has another" if model.dialect.lists_tools else ""


def main(folder, *names):
    counts = Counter()
    for path in sorted(Path(folder).glob("*.jinja")):
        if names and not any(name in path.name for name in names):
            continue
        try:
            outcome, detail = try_template(path.read_text())
        except Exception as error:
            outcome, detail = "FAILED", f"{type(error).__name__}: {error}"
        counts[outcome] += 1
        print(f"{path.stem}: {outcome} {detail}", flush=True)
    print(dict(counts))
    return "FAILED" in counts


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
