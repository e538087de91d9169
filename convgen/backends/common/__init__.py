"""What the C and CUDA generators share: names, formulas, memory placement and templates."""
