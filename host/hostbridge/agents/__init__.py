"""Agents: a model, a runtime, and a place in the session's tree."""
