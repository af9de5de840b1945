"""What one user's earlier runs have measured on this machine."""

from trimtab.history.store import History, Measurement, Usage, home

__all__ = ["History", "Measurement", "Usage", "home"]
