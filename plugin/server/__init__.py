"""An HTTP server for an `LLM`, with OpenAI's interface. It needs the `serve` extra."""

from pagedcl.server.app import Limits, create_app

__all__ = ["Limits", "create_app"]
