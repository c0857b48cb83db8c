"""A handler that writes, and so waits for a person. It only keeps a list: no mail is sent."""

from hostbridge import handler

outbox: list[tuple[str, str]] = []


@handler("outbox.send", approval=True, max_calls=3)
async def send(to: str, text: str) -> int:
    """Put a message in the outbox, and return how many it holds."""
    outbox.append((to, text))
    return len(outbox)
