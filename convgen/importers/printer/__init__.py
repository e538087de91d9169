"""Prints layers as a readable model file, with blocks, repeats and few labels.

model_file  the whole text
regions     finds the layers that become blocks; `blocks` prints those
lines       joins statements, and labels them
statements  the text of one layer
"""
