"""What one node will spend on its peers. Past a limit, a peer gets a quick refusal."""

MAX_RECORD_BYTES = 4 * 2**20
"""The largest request or reply. Anything bigger belongs in a payload or a blob."""

MAX_MESSAGE_BYTES = MAX_RECORD_BYTES + 4096
"""The largest gRPC message: a record, and what frames it."""

MAX_BLOB_BYTES = 2**38
MAX_BLOBS_PER_CALL = 4096
"""A transfer of more blobs than this is split over several calls."""

MAX_CONNECTIONS = 900
"""Below the usual limit of 1,024 descriptors, so that a crowd cannot keep a node from its files."""

MAX_CALLS = 512
MAX_CALLS_PER_CALLER = 256
MAX_STANDING_CALLS = 512
MAX_STANDING_CALLS_PER_CALLER = 128
"""Duplex calls have slots of their own, so that they never keep out a short call."""

OUTBOX_BYTES = 2 * 2**20
"""What one end of a duplex call queues before a sender must wait."""

MAX_REFUSAL_BYTES = 2000
"""Escaped, a refusal's text triples at worst, and must fit in gRPC's 8 KiB of trailers."""

OPENING_SECONDS = 30.0
"""How long a caller may take to send its request."""

SILENCE_SECONDS = 300.0
"""How long a listener waits for a caller to send, or to take, one piece of a payload."""

KEEPALIVE_SECONDS = 10.0
KEEPALIVE_ANSWER_SECONDS = 20.0
"""A connection is dead once a ping has gone unanswered this long. Busy handlers delay no ping."""

IDLE_SECONDS = 120.0
"""A caller hangs up after this long with no call in progress; a listener, after three times it."""

NONCE_SECONDS = 600.0
"""A credential serves for between one and two times this. Calls in progress outlast it."""
