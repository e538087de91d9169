"""What training stores: build folders, run folders, checkpoints and weights files."""
