"""The most that a program may ask for. Each limit is far above what real models need."""

MAX_NODES = 100_000
MAX_ARGUMENTS = 2_000_000
"""Numbers, references and formula terms in one graph, all told."""
MAX_CUTS = 63
MAX_CROSSING = 256
"""Tensors that cross one cut."""
MAX_TENSORS = 50_000
MAX_COLUMNS = 256
MAX_LENGTHS = 16
"""Sizes besides the rows that vary from batch to batch, each on its own."""
MAX_SHAPES = 16_384
"""Distinct shapes among one pipeline's batches. A trainer is probed on every one."""
MAX_PIECES = 16_384
"""Items in one list, whether an argument or the result of a split."""
MAX_NESTING = 16
MAX_RANK = 16
MAX_NAME_LENGTH = 512
MAX_TENSOR_BYTES = 64 * 2**30
MAX_TERMS = 64
