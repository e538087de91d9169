"""Orders kernels, shares them between threads, and places their buffers."""
