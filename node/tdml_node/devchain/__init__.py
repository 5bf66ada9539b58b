"""A durable single-node Ethereum chain for one machine: py-evm on SQLite, behind JSON-RPC.

Each transaction gets its own block, which is synced to disk before the chain answers. The base fee
is fixed. Timestamps follow the wall clock and may repeat, and calls run at the present time.

There is no mempool, so a nonce from the future is refused. There are no reorgs, `eth_newFilter`,
blob transactions or Merkle proofs: a header's state root is only a digest of its block's changes.
History is never pruned. SQLite has no checksums, so a changed byte inside a value goes unnoticed.

A gas estimate comes from one run, and can be too low for a contract that branches on `gasleft()`.
Clients of the first release need `tdml_mineIfSuccessful` and `tdml_awaitLogs`.
"""

from tdml_node.devchain.server import serve

__all__ = ["serve"]
