"""A simulated provider on loopback: Anthropic Messages, OpenAI Responses and OpenAI chat. It is not a real model.

A script decides what the model says. The server does the rest as providers document it: it validates requests,
signs reasoning, streams, caches, limits and bills. A token is four bytes here.
"""

from .dialects import LLAMA_CPP, NO_VISION, OLLAMA, VLLM, Dialect
from .limits import Limits
from .script import Asked, Refuse, Say
from .server import KEY, ModelServer

__all__ = [
    "KEY",
    "LLAMA_CPP",
    "NO_VISION",
    "OLLAMA",
    "VLLM",
    "Asked",
    "Dialect",
    "Limits",
    "ModelServer",
    "Refuse",
    "Say",
]
