"""Exports a trained model as C that needs no Python, heap or threads."""

from convgen.exporters.c.floats import export_c
from convgen.exporters.c.folder import Exported

__all__ = ["Exported", "export_c"]
