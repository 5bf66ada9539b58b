"""The receipt that comes with a model, its evidence, and checking both against the chain."""
