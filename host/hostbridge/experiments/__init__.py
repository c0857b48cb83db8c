"""Ready-made experiments: a skill's evals, and long-context tasks with known answers."""
