"""POST /v1/embeddings, as in OpenAI's API, and /v1/rerank, as in Cohere's."""

import base64
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from unspool.results import Stats
from unspool.wire.bodies import Addressed, Fields
from unspool.wire.exchange import Exchange
from unspool.wire.failures import WireError
from unspool.wire.items import Json


class RetrievalBody(Addressed):
    truncate: Literal["keep_start", "keep_end"] | None = None
    cache_salt: str | None = None


class EmbeddingsBody(RetrievalBody):
    input: str | list[str] | list[int] | list[list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    check_tokens: bool = True


class Document(Fields):
    text: str


class RerankBody(RetrievalBody):
    query: str
    documents: list[str | Document]
    top_n: int = Field(0, ge=0)
    """As in vLLM, 0 asks for all."""
    return_documents: bool = True


class Retrieval(Exchange):
    """All of its texts are one caller, which takes turns with the others, and so one place in the queue."""

    body: RetrievalBody

    def engine_options(self) -> dict[str, Any]:
        if self.body.cache_salt is not None and self.engine.backend.bytes_needed(1):  # An encoder keeps no cache.
            message = "this model keeps its texts in one prefix cache, which a cache_salt cannot divide"
            raise WireError(message, param="cache_salt", code="unsupported_parameter")
        self.stats = [Stats()]
        return {"truncate": self.body.truncate or self.host.defaults.get("truncate"), "stats": self.stats[0]}

    def answer(self, **fields: Any) -> Json:
        tokens = self.spent().prompt
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": self.host.model, **fields, "usage": usage}


class Embeddings(Retrieval):
    task = "embed"
    body: EmbeddingsBody

    def read(self) -> None:
        given = self.body.input
        is_single = isinstance(given, str) or (given and isinstance(given[0], int))
        self._texts: list[Any] = [given] if is_single else list(given)
        self.check_count("input", len(self._texts), self.host.limits.texts)
        if self.body.check_tokens and not isinstance(self._texts[0], str):
            self._check_vocabulary()

    def _check_vocabulary(self) -> None:
        """Ids of another vocabulary would give a vector of noise. Only the tokenizer's markers tell them apart."""
        if self.engine.tokenizer is None:
            return
        before, after = self.engine.tokenizer.frame
        for number, tokens in enumerate(self._texts):
            if not after or tokens[: len(before)] != before or tokens[-len(after) :] != after:
                raise WireError(
                    f"input[{number}] is token ids without the markers that this model's tokenizer puts around a text, "
                    "so they may be of another vocabulary. Send strings: in LangChain's OpenAIEmbeddings, set "
                    "check_embedding_ctx_length=False. If the ids are this model's own, send check_tokens: false",
                    param="input",
                    code="invalid_value",
                )

    async def whole(self) -> Json:
        vectors = await self.engine.aembed(
            self._texts, dimensions=self.body.dimensions, prompt_name=self.body.prompt_name, **self.engine_options()
        )
        return self.answer(data=await self.engine.in_thread(lambda: self._data(vectors)))

    def _data(self, vectors: NDArray[np.float32]) -> list[Json]:
        is_packed = self.body.encoding_format == "base64"
        rows = [
            base64.b64encode(row.tobytes()).decode() if is_packed else row.tolist() for row in vectors.astype("<f4")
        ]
        return [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]


class Rerank(Retrieval):
    task = "rerank"
    body: RerankBody

    async def whole(self) -> Json:
        texts = [each if isinstance(each, str) else each.text for each in self.body.documents]
        self.check_count("documents", len(texts), self.host.limits.texts)
        scores = await self.engine.arerank(self.body.query, texts, **self.engine_options())
        results = []
        for index in np.argsort(-scores, kind="stable")[: self.body.top_n or None].tolist():
            document = {"document": {"text": texts[index]}} if self.body.return_documents else {}
            results.append({"index": index, "relevance_score": float(scores[index]), **document})
        return self.answer(id="rerank-" + self.key, results=results)
