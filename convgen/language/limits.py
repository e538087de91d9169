"""Bounds on a model file, far above real use. They keep the refusal of a runaway file quick."""

FILE_BYTES = 1_000_000
TOKENS = 100_000
NAME_LENGTH = 100
ARGUMENTS = 128  # of one statement
NESTING = 32  # of brackets and braces, and of running blocks and repeats
OPERATORS = 100  # one on top of another in a formula
LAYERS = 5_000  # after blocks and repeats are expanded
STEPS = 100_000  # statements, rounds and values evaluated on the way there
