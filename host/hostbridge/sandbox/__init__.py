"""Untrusted code, run in CPython on wasmtime. `run.py` is the life of one Run."""
