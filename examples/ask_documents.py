"""Answers a question with a verbatim quote from your UTF-8 text files, using three models on one server.

pip install openai
unspool serve --name embed --model sentence-transformers/all-MiniLM-L6-v2 \
    --name rerank --model cross-encoder/ms-marco-MiniLM-L6-v2 --name chat --model HuggingFaceTB/SmolLM2-135M-Instruct
python examples/ask_documents.py "Which port does the server listen on?" docs/*.md
"""

import re
import sys
import textwrap
from pathlib import Path

import numpy as np
from openai import APIConnectionError, OpenAI

# A passage may still have more tokens than the two small models take, as in Chinese. They then rank it by its start.
TRUNCATE = {"truncate": "keep_start"}


def read_passages(file: str) -> list[str]:
    """A passage is a paragraph, or a piece of a long one."""
    try:
        text = Path(file).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {file} as UTF-8 text: {error}")
    wrapper = textwrap.TextWrapper(600, expand_tabs=False, replace_whitespace=False, break_on_hyphens=False)
    return [piece for paragraph in re.split(r"\n\s*\n", text) for piece in wrapper.wrap(paragraph.strip())]


def embed(client: OpenAI, texts: list[str]) -> np.ndarray:
    vectors = []
    for start in range(0, len(texts), 256):
        reply = client.embeddings.create(model="embed", input=texts[start : start + 256], extra_body=TRUNCATE)
        vectors += [item.embedding for item in reply.data]
    return np.array(vectors)


def best_match(client: OpenAI, question: str, texts: list[str]) -> int:
    """OpenAI's client has no method for reranking, so this posts the request itself."""
    body = {"model": "rerank", "query": question, "documents": texts, "top_n": 1} | TRUNCATE
    return client.post("/rerank", body=body, cast_to=object)["results"][0]["index"]


def ask(question: str, files: list[str], url: str = "http://127.0.0.1:8000/v1") -> tuple[str, str]:
    """The quote, and the file that holds it."""
    passages = [(text, file) for file in files for text in read_passages(file)]
    if not passages:
        sys.exit("The files hold no text.")
    with OpenAI(base_url=url, api_key="none") as client:
        similarity = embed(client, [text for text, _ in passages]) @ embed(client, [question])[0]
        nearest = [passages[index] for index in np.argsort(-similarity)[:20]]
        passage, file = nearest[best_match(client, question, [text for text, _ in nearest])]

        messages = [{"role": "user", "content": f"Text: {passage}\n\nQuestion: {question}"}]
        reply = client.chat.completions.create(model="chat", messages=messages, extra_body={"quote": passage})
    return reply.choices[0].message.content, file


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        quote, file = ask(sys.argv[1], sys.argv[2:])
    except APIConnectionError as error:
        sys.exit(f"No server answers at {error.request.url}. Start it in another terminal.\n\n{__doc__}")
    print(f'"{quote}" ({file})')
