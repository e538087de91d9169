"""The pass from a causal graph, float or int8, to one that takes a few new readings and stores its history.

timeline  finds time in each tensor, and refuses what is not causal
pools     shortens pools over a whole window
steps     makes the graph of one step
timing    says which steps give results
"""
