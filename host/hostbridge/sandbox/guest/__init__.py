"""The code inside the WebAssembly guest. It runs there as `hostbridge_guest`, and the host never trusts it."""
