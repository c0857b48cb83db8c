"""`local:ID`: an instruct model from the Hugging Face hub or a folder, run in the host by transformers."""

import asyncio
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from hostbridge_protocol.errors import describe

from ..records.messages import Message, Prompt, Reply
from ..util.door import Door
from ..util.threads import to_the_end
from . import fences
from .base import ModelError, OnText
from .reasoning import without_reasoning

try:
    import torch
    import transformers
except ImportError as error:
    raise ImportError('a local model needs the `local` extra; in the checkout, run pip install ".[local]"') from error

_DEFAULT_OUTPUT_TOKENS = 512


class LocalModel:
    def __init__(self, name: str) -> None:
        self.name = name
        source = os.path.expanduser(name.partition(":")[2])
        auto: Any = transformers
        self._tokenizer = auto.AutoTokenizer.from_pretrained(source)
        if not self._tokenizer.chat_template:
            raise ValueError("it has no chat template; choose an instruct model")
        device = torch.accelerator.current_accelerator(check_available=True)
        # safetensors only: the older format is a pickle. Most CPUs compute half precision slowly.
        weights = auto.AutoModelForCausalLM.from_pretrained(
            source, use_safetensors=True, dtype="auto" if device else "float32"
        )
        self._weights = weights.to(device or "cpu")
        self.context_tokens: int | None = getattr(weights.config, "max_position_embeddings", None)
        self._turn = asyncio.Lock()

    async def complete(self, prompt: Prompt, on_text: OnText | None) -> Reply:
        if prompt.with_tool:
            raise ModelError('a local model makes no tool calls; set agents.action = "fence", or leave it out')
        door, stop = Door(), threading.Event()
        tell = (lambda text: door.post(on_text, text)) if on_text else None
        async with self._turn:
            generating = asyncio.ensure_future(to_the_end(partial(self._generate, prompt, tell, stop)))
            try:
                return await asyncio.shield(generating)
            except (RuntimeError, ValueError) as error:
                raise (
                    error if isinstance(error, ModelError) else ModelError(f"{self.name} failed: {describe(error)}")
                ) from None
            finally:
                stop.set()
                await asyncio.gather(generating, return_exceptions=True)

    def cost(self, reply: Reply) -> float | None:
        return 0.0

    async def close(self) -> None:
        del self._weights

    def _generate(self, prompt: Prompt, tell: Callable[[str], object] | None, stop: threading.Event) -> Reply:
        inputs = self._tokenizer.apply_chat_template(
            _chat(prompt), add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        count = inputs["input_ids"].shape[1]
        room = min(prompt.max_tokens or _DEFAULT_OUTPUT_TOKENS, (self.context_tokens or 1 << 30) - count)
        if room <= 0:
            raise ModelError(f"the prompt's {count:,} tokens do not fit {self.name}", "context_overflow")
        text = ""
        opened = "<think>" * self._tokenizer.decode(inputs["input_ids"][0, -4:]).rstrip().endswith("<think>")

        def enough(tokens: Any, scores: Any, **_: Any) -> Any:
            """An agent's reply ends with its first block: a small model would go on to invent the output."""
            nonlocal text
            before, text = text, self._tokenizer.decode(tokens[0, count:], skip_special_tokens=True)
            if tell:
                tell(text[len(before) :])
            said = without_reasoning(opened + text, lambda tag: False).text if tell and "`" in text[-4:] else ""
            blocks = fences.split(said)[0]
            done = stop.is_set() or any(block.closed and block.language == "python" for block in blocks)
            return torch.tensor([done], device=tokens.device)

        sampling = (
            {"do_sample": True, "temperature": prompt.temperature} if prompt.temperature else {"do_sample": False}
        )
        tokens = self._weights.generate(
            **inputs.to(self._weights.device), max_new_tokens=room, stopping_criteria=[enough], **sampling
        )
        written = tokens.shape[1] - count
        return Reply(Message("assistant", opened + text, truncated=written >= room), count, written)


def _chat(prompt: Prompt) -> list[dict[str, str]]:
    chat = [{"role": "system", "content": prompt.system}] if prompt.system else []
    for message in prompt.messages:
        role = "assistant" if message.role == "assistant" else "user"
        if chat and chat[-1]["role"] == role:
            chat[-1]["content"] += f"\n\n{message.text}"
        else:
            chat.append({"role": role, "content": message.text})
    return chat
