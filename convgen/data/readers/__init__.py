"""A reader for each format. `registry.py` lists them, and says how to add one."""
