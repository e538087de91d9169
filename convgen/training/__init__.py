"""Everything between a compiled network and a trained one: weights, the loop, run folders and build folders."""
