"""The model as data: export, the graph format, execution, and cutting into stages."""
