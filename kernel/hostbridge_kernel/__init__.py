"""The Jupyter kernel whose cells can ask a host for whatever needs authority."""

from hostbridge_protocol.platforms import require_posix

require_posix()
