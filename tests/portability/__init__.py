"""Builds and runs generated C in ways that the CPU target does not: sanitised, for ARM, and as assembly."""
