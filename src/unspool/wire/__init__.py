"""OpenAI's request and response bodies, mapped to and from the engine. The server and batch files share this."""

from unspool.wire.call import CHAT, COMPLETIONS, Call, parse
from unspool.wire.failures import WireError, error_body
from unspool.wire.limits import Limits
from unspool.wire.reply import Reply

__all__ = ["CHAT", "COMPLETIONS", "Call", "Limits", "Reply", "WireError", "error_body", "parse"]
