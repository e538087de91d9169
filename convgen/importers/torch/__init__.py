"""Turns a graph that TorchDynamo captured into layers, for `convgen.from_torch` and the `torch.compile` back end.

specialization  fixes the graph's sizes, and records each tensor's layout and aliasing
translator      applies each node's rule, and tracks the tensors that the layers read
  layer_rules        convolutions, dense layers, norms, pools and resizing
  elementwise_rules  activations and arithmetic
  layout_rules       reshaping, slicing, padding and joining
importer        makes a model from a whole module
parameters      says which of its weights are frozen, and which are tied
"""

from convgen.importers.torch import elementwise_rules, layer_rules, layout_rules  # noqa: F401 (registers the rules)
