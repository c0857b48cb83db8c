"""A Run's files: their copy, their limits and their capsule."""
