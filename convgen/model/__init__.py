"""The Python API."""

from convgen.model.model import Model
from convgen.model.opening import compile, load, read

__all__ = ["Model", "compile", "load", "read"]
