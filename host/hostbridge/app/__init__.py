"""What users open, and the one place where the parts are put together."""
