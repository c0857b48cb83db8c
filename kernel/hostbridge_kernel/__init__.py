"""The Jupyter kernel whose cells can ask a host for whatever needs authority."""
