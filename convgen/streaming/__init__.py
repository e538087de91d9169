"""The pass from a causal graph, float or int8, to one that takes a few new readings and stores its history.

timeline  finds time in each tensor, and refuses what is not causal
steps     makes the graph of one step
"""
