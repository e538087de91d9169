"""Tables of values, or of the names of images."""
