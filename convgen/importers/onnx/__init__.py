"""Reads ONNX. `importing` leads through these:

reading       opens the file, and `metadata` finds what it says of the data
screening     follows the shapes alone, where the input is large
translation   runs through its nodes, with a rule for each operator (`operators`, `windows`, `resizing`)
views, moves  follow the operators that only move data
formulas      gathers arithmetic, and `recognition` finds its layers
computing     applies a layer to a view, which makes one of the `steps`
folding       moves fixed arithmetic into weights
sizing        makes resizes and crops follow the input's shape
scaling       joins the scaling in front of the graph with the graph's own
writing       gives the model file's text
"""
