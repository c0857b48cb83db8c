"""The files of the distributions in `sandbox.packages`, and of all that they require."""

from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def package_files(names: Sequence[str]) -> dict[str, Path]:
    """Each file by its path below site-packages. A name is a distribution's, or one that you import."""
    files: dict[str, Path] = {}
    wanted, seen = list(names), set()
    for name in wanted:
        if canonicalize_name(name) in seen:
            continue
        seen.add(canonicalize_name(name))
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            if name not in (providers := metadata.packages_distributions()):
                raise RuntimeError(f"sandbox.packages needs {name!r}; install it beside hostbridge") from None
            wanted += providers[name]
            continue
        for file in distribution.files or ():
            if file.suffix == ".pth" and not any(other.suffix == ".py" for other in distribution.files or ()):
                raise RuntimeError(f"sandbox.packages needs {name!r} installed for real, not as an editable")
            # direct_url.json holds a host path, or a URL that may carry a token.
            if file.parts[0] != ".." and file.suffix != ".pyc" and file.name != "direct_url.json":
                files[file.as_posix()] = Path(file.locate())
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                wanted.append(requirement.name)
    return files
