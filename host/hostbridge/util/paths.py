"""Where the host keeps its files."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    """The store, contexts, capsules and logins."""
    return Path(os.environ.get("HOSTBRIDGE_HOME") or platformdirs.user_state_dir("hostbridge")).absolute()


def cache() -> Path:
    """The built guest."""
    return Path(os.environ.get("HOSTBRIDGE_CACHE") or platformdirs.user_cache_dir("hostbridge")).absolute()


def user_config() -> Path:
    return platformdirs.user_config_path("hostbridge") / "hostbridge.toml"


def private_folder(*names: str) -> Path:
    """A folder below `home()` that only this user can enter, made if need be."""
    folder = home()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in names:
        folder /= name
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder
