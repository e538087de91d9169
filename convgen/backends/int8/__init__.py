"""Compiles an int8 graph to C that has integers alone, and gives the same bits on every processor.

instructions  what each family of processors multiplies at once
fixed_point   turns real gains into multipliers and shifts that cannot overflow
phases        cuts a convolution into stride phases, each with its weights and multipliers
gathered      plans those for microcontrollers; `direct` and `winograd` for vectors, with the costs in `tiles`
elementwise   plans sums, products, joins and softmax; `resampling` plans averages, upsampling, crops and padding
selection     picks each operation's plan, which is a `call` of a template
program       places the buffers in the arena, and prints the C
host_source   adds the threads that a `host` has, and the conversion of inputs and outputs
library       builds and runs that C on this machine
"""
