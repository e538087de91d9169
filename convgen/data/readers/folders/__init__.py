"""Decides which image files are samples, and what their parts, classes and targets are. Nothing here decodes one."""
