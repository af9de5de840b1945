"""The names in tasks that trimtab 0.1.0 pickled. Import from `trimtab.calls.definition`."""

from trimtab.calls.definition import Definition, _blank_code, _NotPickled

__all__ = ["Definition", "_NotPickled", "_blank_code"]
