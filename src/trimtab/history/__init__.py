"""What one user's earlier runs have measured on this machine."""

from trimtab.history.store import RUNS_KEPT, History, Measurement, Usage, home

__all__ = ["RUNS_KEPT", "History", "Measurement", "Usage", "home"]
