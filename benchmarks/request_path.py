"""Counts the files of unspool that one chat with a tool and a schema enters, on all threads.

python -m benchmarks.request_path [MODEL]
"""

import sys
import threading
from collections import Counter
from pathlib import Path

import unspool

SOURCE = str(Path(unspool.__file__).parent)
ONCE = ("read_messages", "Answer.start")


def one_string(name):
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}


def main(model="ibm-granite/granite-4.0-350m"):
    calls = Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(SOURCE):
            calls[frame.f_code.co_filename, frame.f_code.co_qualname] += 1

    threading.setprofile(count)
    sys.setprofile(count)
    with unspool.load(model) as engine:
        chats = [
            ("the first chat", "Oslo", "city"),
            ("the same tool again", "Rome", "city"),
            ("a new tool", "Bern", "town"),
        ]
        for label, city, key in chats:
            calls.clear()
            engine.generate(
                [{"role": "user", "content": f"What is the weather in {city}?"}],
                tools=[{"type": "function", "function": {"name": "weather", "parameters": one_string(key)}}],
                constraint=unspool.JsonSchema(one_string("answer")),
            )
            files = {file for file, _ in list(calls)}
            counts = {name: number for (_, name), number in list(calls.items()) if name in ONCE}
            print(f"{label}: {len(files)} files; calls of {counts}")


if __name__ == "__main__":
    main(*sys.argv[1:])
