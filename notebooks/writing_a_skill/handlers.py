"""The host's half of the skill. A real one would hold a key, or a connection to a database."""

from hostbridge import HostError, handler

STOCK = {"bolt": 120, "nut": 4, "washer": 0}


@handler("stock.level", effect="external_read")
async def level(item: str) -> int:
    """How many of an item are in stock."""
    if item not in STOCK:
        raise HostError(f"no such item; there are {sorted(STOCK)}", "not_found")
    return STOCK[item]
