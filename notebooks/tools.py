"""The tour's handlers. They run in the host."""

from pathlib import Path

from hostbridge import handler


@handler("math.add", effect="pure")
async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


@handler("penguins.csv", effect="external_read")
def penguins() -> str:
    """The Palmer penguins data set, as CSV."""
    return (Path(__file__).parent / "data" / "penguins.csv").read_text()
