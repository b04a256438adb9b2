"""Text generation: requests, the scheduler, and the loop that runs its steps on the device."""

from pagedcl.engine.chat.preparer import Prepared
from pagedcl.engine.embedder import Embedder
from pagedcl.engine.llm import LLM
from pagedcl.engine.options import Options
from pagedcl.engine.request import Completion, LogProbabilities, Request

__all__ = ["LLM", "Completion", "Embedder", "LogProbabilities", "Options", "Prepared", "Request"]
