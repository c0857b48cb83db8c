"""One Run, from its request to its response."""
