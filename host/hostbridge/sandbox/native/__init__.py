"""The native backend: a Run in a confined process."""
