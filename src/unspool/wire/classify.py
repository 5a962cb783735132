"""POST /v1/classify: a label for each text, with the probabilities of all."""

from unspool.engine.classify import read_labels
from unspool.wire.bodies import Addressed
from unspool.wire.exchange import Exchange
from unspool.wire.items import Json


class ClassifyBody(Addressed):
    input: str | list[str]
    labels: list[str] | dict[str, str | None]
    instruction: str | None = None
    cache_salt: str | None = None


class Classify(Exchange):
    body: ClassifyBody

    def read(self) -> None:
        self._texts = [self.body.input] if isinstance(self.body.input, str) else self.body.input
        self.places = len(self._texts)
        self.check_count("input", self.places, min(self.host.limits.prompts, self.host.limits.queue))
        read_labels(self.body.labels)

    async def whole(self) -> Json:
        salt = self.host.defaults.get("cache_salt") if self.body.cache_salt is None else self.body.cache_salt
        results = await self.engine.aclassify(self._texts, self.body.labels, self.body.instruction, cache_salt=salt)
        for index, result in enumerate(results):
            if result.error is not None:
                result.error.args = (f"input[{index}]: {result.error}",)
                raise result.error
        self.results = results
        data = [
            {"index": index, "value": result.value, "probabilities": result.probabilities}
            for index, result in enumerate(results)
        ]
        head = {"id": "classify-" + self.key, "object": "list", "model": self.host.model}
        return head | {"data": data, "usage": self.usage()._replace(output=0).for_openai()}
