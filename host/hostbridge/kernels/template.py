"""The template of kernels."""

from ..processes.template import Template

_QUIET_DEBUGGER = {"PYDEVD_DISABLE_FILE_VALIDATION": "1"}


def kernel_template() -> Template:
    return Template(f"{__package__}.forked", ["hostbridge_kernel.owned"], _QUIET_DEBUGGER)
