"""Makes and runs int8 models.

rounding     what an int8 model has beside its float weights, and how that is stored
lowering     the pass from the float graph to the int8 graph, with `formulas` for its elementwise part
features     the features of sound, which stay floats in front of the int8 graph
calibration  chooses the scales from samples
errors       finds the layers that lose most
simulation   the float graph with simulated rounding, for fine-tuning
state        runs the int8 graph in place of the float one
onnx_export  adds the rounding to the float model's ONNX graph
"""

VERSION_TENSOR = "int8_version"  # in a weights file, it marks an int8 model
