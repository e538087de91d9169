"""`convgen predict`."""
