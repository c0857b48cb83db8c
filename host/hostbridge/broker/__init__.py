"""The way from a caller's request to a handler."""
