"""A validator's workers on a Ray cluster.

They are the workers that it would fork on its own machine, forked by an actor on each Ray node.
Only `client` imports Ray, in a process of its own that holds no key: a Ray client unpickles what
the cluster sends, and the cluster runs strangers' graphs.
"""
