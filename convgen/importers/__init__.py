"""Turns other frameworks' graphs into layers. `onnx` and `torch` have a rule for each operator, and share the rest:

layer_specs     layers that have no names yet
views           tracks layout operators symbolically; `layout_ops` finds layers for those that remain
view_layers     applies a layer to a view in any layout; `windows` does so for convolutions and pools
folding         folds constant scales, shifts and channel gathers into weights
relative_sizes  makes resizes and crops follow the input's shape
tying           finds the layers that share their weights
rounding        takes an int8 model's scales from a quantised graph
names           names the inputs, outputs and weights
printer         writes the model file
"""
