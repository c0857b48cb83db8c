"""The entry point of the `hostbridge` command."""

import gc
import os
import sys


def main() -> None:
    if sys.argv[1:2] == ["sandbox"] and not {"-h", "--help"} & set(sys.argv):
        from .processes import recipes, spawning

        # The worker verifies and loads the guest on another core while this process does its imports.
        spawning.spawn_early(recipes.guests())
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # looking for them takes 20 ms
    gc.set_threshold(100_000)  # imports make many objects and little garbage
    from .cli import commands

    try:
        commands()
    finally:
        gc.freeze()  # so that the exit does not walk them all


if __name__ == "__main__":
    main()
