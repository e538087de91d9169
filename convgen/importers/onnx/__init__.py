"""Imports ONNX. `importer` runs these stages, and then those that all importers share:

graph          loads the file and sorts its nodes
own_layers     takes the features of sound and `detect` back from convgen's own export
quantized      restates operators on integers as operators on real numbers
shape_check    runs shape inference first, if the input is large
translator     folds constants, and applies each node's rule (`operators`, `conv_pool`, `resize`) to get layers
  formulas     collects elementwise arithmetic; `patterns` matches its normal form (`algebra`) to layers
  problems     lists the nodes that have no layers
input_scaling  reads the file's metadata, and composes the preprocessing with the graph's own scaling
result         writes and describes the model
"""
