"""The WebAssembly backend: building the guest, and the workers that run it."""
