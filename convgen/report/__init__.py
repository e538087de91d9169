"""Summaries, tables, plots and the HTML report."""
