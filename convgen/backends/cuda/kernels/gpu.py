"""The nominal GPU that plans are made for, so that a model has the same source on all cards of one architecture."""

WARP = 32
BLOCK = 256  # threads, unless there is too little work
MULTIPROCESSORS = 128
MEGAKERNEL_THREADS = 512  # of a block that takes one sample through many kernels
LAUNCH_CYCLES = 4000
MEMORY_CYCLES = 500  # the wait for one load from global memory
BUSY_BLOCKS = 4 * MULTIPROCESSORS  # enough to hide the wait for memory
VECTOR_BYTES = 16  # the widest load
