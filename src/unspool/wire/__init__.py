"""The bodies of OpenAI's and Anthropic's APIs, mapped to and from the engine. The server and batch files share this."""

from unspool.wire.anthropic import Messages, TokenCount
from unspool.wire.chat import ChatCompletion
from unspool.wire.classify import Classify
from unspool.wire.completions import TextCompletion
from unspool.wire.exchange import Exchange, Generation
from unspool.wire.responses import Responses
from unspool.wire.retrieval import Embeddings, Rerank
from unspool.wire.tokens import Detokenize, Tokenize

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
GENERATIONS: dict[str, type[Generation]] = {
    CHAT: ChatCompletion,
    COMPLETIONS: TextCompletion,
    RESPONSES: Responses,
    MESSAGES: Messages,
}
ROUTES: dict[str, type[Exchange]] = {
    **GENERATIONS,
    f"{MESSAGES}/count_tokens": TokenCount,
    "/v1/classify": Classify,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}
