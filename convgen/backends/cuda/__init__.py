"""The CUDA target: plans for each kernel, and the source that they become."""
