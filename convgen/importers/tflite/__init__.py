"""Imports TensorFlow Lite, by restating it for the ONNX importer.

file     reads the format
to_onnx  finds the operators that the outputs need, and applies each one's rule (`operators`) to a `writer`
"""
