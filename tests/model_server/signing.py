"""Reasoning that a client must hand back unchanged. It needs no state, so it outlives a server."""

import base64
import hmac

from .script import encoded


def signature(text):
    return hmac.new(b"simulated provider", encoded(text), "sha256").hexdigest()[:32]


def seal(text):
    return signature(text) + base64.b64encode(encoded(text)).decode()


def unseal(sealed):
    """The text, or None if this is not what `seal` gave."""
    try:
        text = base64.b64decode(sealed[32:]).decode(errors="surrogatepass")
    except ValueError:
        return None
    return text if seal(text) == sealed else None
