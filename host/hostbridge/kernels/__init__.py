"""Jupyter kernels as the host sees them: their sockets, their bridge and their life."""
