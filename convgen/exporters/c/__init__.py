"""Exports a trained model as C that needs no Python, heap or threads."""

from convgen.exporters.c.folder import Exported, export_c

__all__ = ["Exported", "export_c"]
