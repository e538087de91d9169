"""A detector's results: boxes from its outputs, and their mean average precision."""
