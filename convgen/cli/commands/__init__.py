"""The subcommands of `convgen`, one to a module.

A module's docstring is its help. It has `add_arguments(parser)` and `run(options)`, and `run` imports what it needs,
so that --help answers at once.
"""
