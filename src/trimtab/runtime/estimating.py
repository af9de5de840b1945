"""The name in estimates that trimtab 0.1.0 pickled. Import from `trimtab.runtime.estimate`."""

from trimtab.runtime.estimate import Estimate

__all__ = ["Estimate"]
