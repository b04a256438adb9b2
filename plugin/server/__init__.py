"""An HTTP server for an `LLM`, with OpenAI's interface. It needs the `serve` extra."""

from pagedcl.server.app import create_app
from pagedcl.server.limits import Limits

__all__ = ["Limits", "create_app"]
