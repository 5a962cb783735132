"""An HTTP server with OpenAI's and Anthropic's APIs."""

from unspool.errors import require

require("fastapi", "server", "the server")
require("prometheus_client", "server", "the server")

from unspool.server.app import create_app  # noqa: E402
from unspool.wire.limits import Limits  # noqa: E402

__all__ = ["Limits", "create_app"]
