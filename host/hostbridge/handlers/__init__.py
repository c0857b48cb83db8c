"""The built-in request types, one module for each family."""
