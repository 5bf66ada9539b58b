"""`tdml-node doctor`: checks of a node that change nothing, and why it is not being hired."""
