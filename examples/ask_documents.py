"""Answers a question with a verbatim quote from your text files, using three models on one server.

unspool serve --name embed --model sentence-transformers/all-MiniLM-L6-v2 \
    --name rerank --model cross-encoder/ms-marco-MiniLM-L6-v2 --name chat --model HuggingFaceTB/SmolLM2-135M-Instruct
python examples/ask_documents.py "Which port does the server listen on?" docs/*.md
"""

import re
import sys
from pathlib import Path

import numpy as np
from openai import OpenAI


def ask(question: str, files: list[str], url: str = "http://127.0.0.1:8000/v1") -> tuple[str, str]:
    """The quote, and the file that holds it."""
    # A passage is a paragraph, or a piece of a long one.
    pattern = re.compile(r"\S(?:(?!\n\s*\n).){0,600}\S*", re.DOTALL)
    passages = [(text, file) for file in files for text in pattern.findall(Path(file).read_text("utf-8-sig"))]
    texts, cut = [question, *(text for text, _ in passages)], {"truncate": "keep_start"}
    with OpenAI(base_url=url, api_key="none") as client:
        batches = [texts[start : start + 256] for start in range(0, len(texts), 256)]
        replies = [client.embeddings.create(model="embed", input=batch, extra_body=cut) for batch in batches]
        vectors = np.array([item.embedding for reply in replies for item in reply.data])
        near = [passages[index] for index in np.argsort(-vectors[1:] @ vectors[0])[:20]]

        body = {"model": "rerank", "query": question, "documents": [text for text, _ in near], "top_n": 1} | cut
        passage, file = near[client.post("/rerank", body=body, cast_to=object)["results"][0]["index"]]

        messages = [{"role": "user", "content": f"Text: {passage.strip()}\n\nQuestion: {question}"}]
        reply = client.chat.completions.create(model="chat", messages=messages, extra_body={"quote": passage})
    return reply.choices[0].message.content, file


if __name__ == "__main__":
    print('"{}" ({})'.format(*ask(sys.argv[1], sys.argv[2:])))
