"""Image files: as inputs, as masks and as target images."""
