"""The Python API."""

from convgen.api.constructors import compile, load, read
from convgen.api.model import Model

__all__ = ["Model", "compile", "load", "read"]
