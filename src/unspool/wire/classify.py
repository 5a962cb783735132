"""POST /v1/classify: a label for each text, with the probabilities of all."""

import secrets
from typing import Any

from unspool.engine.classify import read_labels
from unspool.wire.bodies import Addressed, read_body
from unspool.wire.choices import spell_usage
from unspool.wire.exchange import Exchange
from unspool.wire.failures import WireError
from unspool.wire.host import Host
from unspool.wire.items import Json


class ClassifyBody(Addressed):
    input: str | list[str]
    labels: list[str] | dict[str, str | None]
    instruction: str | None = None


class Classify(Exchange):
    body: ClassifyBody

    def __init__(self, host: Host, body: Any) -> None:
        super().__init__(host, body)
        self.body = read_body(ClassifyBody, body, host.limits.nesting)
        self._texts = [self.body.input] if isinstance(self.body.input, str) else self.body.input
        most = min(host.limits.prompts, host.limits.queue)
        if not 1 <= len(self._texts) <= most:
            raise WireError(f"input has {len(self._texts)} texts; it must have 1 to {most}", param="input")
        read_labels(self.body.labels)

    @property
    def places(self) -> int:
        return len(self._texts)

    async def whole(self) -> Json:
        results = await self.engine.aclassify(self._texts, self.body.labels, self.body.instruction)
        for index, result in enumerate(results):
            if result.error is not None:
                result.error.args = (f"input[{index}]: {result.error}",)
                raise result.error
        self.results = results
        data = [
            {"index": index, "value": result.value, "probabilities": result.probabilities}
            for index, result in enumerate(results)
        ]
        prompt = sum(result.stats.prompt_tokens for result in results)
        cached = sum(result.stats.cached_tokens for result in results)
        head = {"id": "classify-" + secrets.token_hex(12), "object": "list", "model": self.host.model}
        return head | {"data": data, "usage": spell_usage(prompt, cached, 0)}
