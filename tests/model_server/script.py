"""What a script is given, and what it may answer. Both are the same for every wire format."""

import base64
import hashlib
import io
from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import Image

TOKEN_BYTES = 4
_PIXELS_PER_TOKEN = 750


def encoded(text):
    return text.encode(errors="surrogatepass")


def tokens(text):
    return -(-len(encoded(text)) // TOKEN_BYTES)


@dataclass
class Refuse(Exception):
    """An HTTP error, in the format's own envelope unless `body` replaces it."""

    status: int
    message: str = "scripted refusal"
    code: str | None = None
    headers: dict = field(default_factory=dict)
    body: object = None


@dataclass
class Say:
    text: str = ""
    code: str | list[str] | None = None  # one call of the `python` tool, or several
    cut: bool = False  # the stream stops halfway, and ends as if all were well
    reset: bool = False  # the connection drops halfway
    length: bool = False  # it ends at the length limit; a reply longer than the request allows does so by itself
    thinking: str = ""
    commentary: str = ""  # said before `text`. Only Responses tells the two apart.
    refusal: str = ""  # the model declines, in these words
    filtered: bool = False  # a content filter ends the reply
    stop: str | None = None  # the reason for its end, in the provider's own word
    call_id: str | None = None  # of every call
    error: Refuse | None = None  # arrives halfway through a stream; with no stream, in place of the reply


class Block(NamedTuple):
    """A piece of a prompt. `ttl_s` is set if the request asks for the cache to be written up to its end."""

    role: str
    text: str
    ttl_s: int | None = None

    @property
    def tokens(self):
        return tokens(self.text) + 3


class Asked:
    """One request. `messages` are in the format's own shape, without the system's."""

    def __init__(self, body, system, messages, blocks, step, max_tokens, thoughts=()):
        self.body = body
        self.model = body["model"]
        self.system = text_of(system)
        self.messages = messages
        self.task, self.last = text_of(messages[0]), text_of(messages[-1])
        self.step = step  # the number of the model's earlier replies
        self.blocks = blocks
        self.max_tokens = max_tokens
        self.thoughts = list(thoughts)  # earlier reasoning that came back intact

    @property
    def tokens(self):
        return sum(block.tokens for block in self.blocks)

    @property
    def images(self):
        """The bytes of each, in order."""
        return list(images_in(self.messages))


def images_in(content):
    if isinstance(content, list):
        for part in content:
            yield from images_in(part)
    elif isinstance(content, dict) and content.get("type") in ("image", "image_url", "input_image"):
        source = content.get("source") or content["image_url"]
        data = source if isinstance(source, str) else source.get("data") or source["url"]
        yield base64.b64decode(data.rpartition(",")[2])
    elif isinstance(content, dict):
        yield from images_in(content.get("content") or content.get("output"))


def billed_text(part):
    """An image counts by its pixels, as text of that length which is the same for the same image."""
    texts = [text_of(part)]
    for data in images_in(part):
        try:
            width, height = Image.open(io.BytesIO(data)).size
        except OSError:
            raise Refuse(400, "Could not process image", "invalid_image") from None
        texts.append(hashlib.sha256(data).hexdigest().ljust(width * height // _PIXELS_PER_TOKEN * TOKEN_BYTES))
    return "".join(texts)


def text_of(content):
    if isinstance(content, list):
        return "\n".join(map(text_of, content))
    if isinstance(content, dict):
        return text_of(content.get("text") or content.get("content") or content.get("output"))
    return content or ""


def parts_of(content):
    """Content as a list of parts, which every format also takes as one string."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def require(condition, message, code=None):
    if not condition:
        raise Refuse(400, message, code)
