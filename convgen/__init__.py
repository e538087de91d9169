"""convgen compiles convolutional networks to C and CUDA."""

from convgen.errors import Error

__all__ = ["Error"]
