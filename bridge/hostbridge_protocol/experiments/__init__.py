"""The caller's side of `rlm.evaluate`: cases, scores, their intervals, and the report."""
