"""Explains traces. `analysis.py` works out what happened, and `checks/` what was wrong with it."""
