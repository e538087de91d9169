"""From programs to source code, for each target."""
