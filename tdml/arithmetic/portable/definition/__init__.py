"""The kernels that define portable arithmetic. Changing a bit takes a new execution version."""
