"""Compiles an int8 graph to C that has integers alone, and gives the same bits on every processor.

instructions  what each family of processors multiplies at once
fixed_point   turns real gains into multipliers and shifts that cannot overflow
phases        cuts a convolution into stride phases, each with its weights and multipliers
convolutions  plans those for microcontrollers; `direct` and `winograd` for vectors, with the costs in `tiles`
kernels       chooses among those plans, and plans the other operations
program       places the buffers with `arena`, and prints the C
host_source   adds the threads that a `host` has, and the conversion of inputs and outputs
library       builds and runs that C on this machine
"""
