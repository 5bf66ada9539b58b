"""Fuzz everything that parses a peer's messages, under a memory cap.

    nice -n 19 python benchmarks/fuzz_messages.py --seconds 600

The parsers are native code, where Python coverage guides nothing, so valid messages are mutated
with knowledge of their structure instead. A target passes if it refuses an input with a
`TdmlError`, or accepts it and keeps its promise. Anything else is a finding, and fails the run.
"""

import argparse
import base64
import json
import logging
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

import msgspec
import psutil
import torch

from tdml.core import TdmlError, digest_of, records, tensors
from tdml.crypto import encryption
from tdml.crypto.keys import Identity
from tdml.rpc import Listener, Peer, PeerUnreachableError, credentials, framing, legacy, transfer
from tdml.rpc.transport import open_channel
from tdml.storage.folder import FolderStore
from tdml.storage.vault import Vault
from tdml.wallet import Wallet

NUMBERS = [-1, 0, 1, 2, 7, 255, 2**31, 2**32, 2**38, 2**40, 2**59, 2**63 - 1, 2**63, 2**64, 10**400]
WORDS = ["", "F32", "BOOL", "U8", "BF16", "int8", "__metadata__", "../x", "\0", "\ud800", "0" * 64]
ODDITIES = [None, True, 1.5, 1e308, float("nan"), [], {}, [0] * 65, [0, 2**59], "x" * 5000]
TOKENS = [b"[" * 5000, b'{"a":' * 2000, b"9" * 5000, b"\\u", b"\xff", b"\n", b'"', b",", b" ", b"-"]


class BrokenPromiseError(Exception):
    pass


def require(kept: bool, promise: str) -> None:
    if not kept:
        raise BrokenPromiseError(promise)


def mutate_bytes(random: Random, data: bytes) -> bytes:
    for _ in range(random.choice([1, 1, 2, 5])):
        start = random.randint(0, min(len(data), random.choice([8, 100, len(data)])))
        end = start + random.choice([0, 1, 1, 8, random.randint(0, len(data))])
        copied = data[random.randint(0, len(data)) :][: random.choice([16, 16400])]
        filling = random.choice([b"", random.randbytes(1), random.choice(TOKENS), copied])
        data = data[:start] + filling + data[end:]
    return data


def mutate_value(random: Random, value: Any) -> Any:
    """Replace, drop, rename or repeat one part of a JSON value."""
    if isinstance(value, list | dict) and value and random.random() < 0.85:
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        key, child = items.pop(place := random.randrange(len(items)))
        renamed = (random.choice(WORDS), child)
        others = [[], [renamed], [(key, child), renamed]]
        changed = [(key, mutate_value(random, child))]
        items[place:place] = changed if random.random() < 0.8 else random.choice(others)
        return dict(items) if isinstance(value, dict) else [child for _, child in items]
    alike = NUMBERS if isinstance(value, int) else WORDS
    return random.choice(alike if random.random() < 0.7 else ODDITIES)


def mutate_json(random: Random, text: bytes) -> bytes:
    if random.random() < 0.25:
        return mutate_bytes(random, text)
    value = json.loads(text)
    for _ in range(random.choice([1, 1, 2, 4])):
        value = mutate_value(random, value)
    return json.dumps(value, separators=(",", ":")).encode()


def encode_unless_raw(record: object) -> bytes:
    return bytes(record) if isinstance(record, msgspec.Raw) else records.encode(record)


def cut(random: Random, data: bytes) -> Iterator[bytes]:
    while data:
        size = random.choice([1, 4, 61, 16400, len(data)])
        yield data[:size]
        data = data[size:]


class Targets(logging.Handler):
    """Each `fuzz_` method tries one input. The listener on loopback logs its bugs to `emit`."""

    def __init__(self, stack: ExitStack) -> None:
        super().__init__(logging.ERROR)
        self.bugs: list[logging.LogRecord] = []
        logging.getLogger("tdml").addHandler(self)
        self.identity = Identity(Wallet(b"\1" * 32))
        store = FolderStore(Path(stack.enter_context(tempfile.TemporaryDirectory())), synced=False)
        self.key = bytes(32)
        self.vault = Vault(store, self.key)
        self.blobs = {self.vault.put(bytes(size)): bytes(size) for size in (0, 9, 16384, 40000)}
        self.sealed = {digest: b"".join(self.vault.ciphertext(digest)) for digest in self.blobs}
        listener = Listener(self.identity, "127.0.0.1:0")
        transfer.serve_blobs(listener, lambda *_: self.vault, lambda *_: self.vault)
        self.endpoint = f"127.0.0.1:{listener.start()}"
        stack.callback(listener.stop)
        self.peer = stack.enter_context(Peer(Wallet(), self.endpoint, self.identity.certificate))
        self.wanted = transfer.Wanted("job", tuple(self.blobs), 1)
        self.offer = transfer.Offer("job", {name: len(blob) for name, blob in self.blobs.items()})

    def emit(self, record: logging.LogRecord) -> None:
        self.bugs.append(record)

    def fuzz_tensors(self, random: Random) -> None:
        sent = {
            name: torch.ones(
                [random.randint(0, 3) for _ in range(random.randint(0, 3))],
                dtype=random.choice(list(tensors.DTYPES.values())),
            )
            for name in "abc"[: random.randint(1, 3)]
        }
        head, *body = map(bytes, tensors.pack(sent))
        if random.random() < 0.3:
            data = mutate_bytes(random, b"".join([head, *body]))
        else:
            text = mutate_json(random, head[8:])
            text += b" " * (-len(text) % 8)
            data = b"".join([len(text).to_bytes(8, "little"), text, *body])
        specs = {name: tensors.TensorSpec.of(tensor) for name, tensor in sent.items()}
        found = tensors.unpack(bytearray(data), random.choice([None, specs]))
        require(b"".join(tensors.pack(found)) == data, "only canonical bytes are accepted")

    def fuzz_records(self, random: Random) -> None:
        record = random.choice(
            [
                self.wanted,
                self.offer,
                transfer.Sizes((1, 2)),
                transfer.Lacking(tuple(self.blobs)),
                tensors.TensorSpec("float32", (2, 3)),
                legacy.Proof(self.identity.wallet.address, "m", "c", bytes(16), True, bytes(65)),
            ]
        )
        found = records.decode(mutate_json(random, records.encode(record)), type(record))
        require(records.decode(records.encode(found), type(record)) == found, "records round-trip")

    def fuzz_credentials(self, random: Random) -> None:
        wallet, verifier = self.identity.wallet, credentials.Verifier(self.identity.certificate)
        good = credentials.sign_in(wallet, self.identity.certificate, verifier.nonce("here"))
        body = base64.urlsafe_b64decode(good.removeprefix("Bearer "))
        altered = random.choice(
            [
                b"Bearer " + base64.urlsafe_b64encode(mutate_json(random, body)),
                mutate_bytes(random, good.encode()),
            ]
        )
        connection = random.choice(["here", "here", "elsewhere"])
        caller = verifier.caller(altered.decode(errors="replace"), connection)
        require((caller, connection) == (wallet.address, "here"), "credentials are signed")

    def fuzz_parts(self, random: Random) -> None:
        [message] = framing.write(self.wanted, random.randbytes(random.choice([0, 9, 300])))
        messages = iter([mutate_bytes(random, message)])
        first = framing.next_part(messages)
        list(framing.payload_of(first, messages))
        require(first.last, "a payload is whole only with its last part")

    def fuzz_legacy_openings(self, random: Random) -> None:
        listener, request = digest_of(self.identity.certificate), records.encode(self.wanted)
        opening = legacy.write_opening(self.identity.wallet, listener, "m", request, "c", False)
        proof, _ = legacy.read_opening(opening, listener)
        forged = msgspec.structs.replace(proof, signature=random.randbytes(64) + b"\x1b")
        altered = random.choice(
            [
                mutate_json(random, records.encode(proof)) + b"\n" + request,
                records.encode(forged) + b"\n" + request,
                mutate_bytes(random, opening),
            ]
        )
        require(legacy.read_opening(altered, listener) == (proof, request), "openings are signed")

    def fuzz_sealed_streams(self, random: Random) -> None:
        digest = random.choice(list(self.blobs))
        altered = mutate_bytes(random, self.sealed[digest])
        self.vault.ingest(digest, cut(random, altered), 40000)
        require(altered == self.sealed[digest], "an altered blob is refused")

    def fuzz_sealed_keys(self, random: Random) -> None:
        encryption.encrypt_to(random.randbytes(32), self.key, b"job")
        sealed = encryption.encrypt_to(self.identity.sealing_key, self.key, b"job")
        altered = mutate_bytes(random, sealed)
        self.identity.decrypt(altered, b"job")
        require(altered == sealed, "an altered key is refused")

    def fuzz_certificates(self, random: Random) -> None:
        certificate = bytearray(self.identity.certificate)
        certificate[random.randrange(len(certificate))] = random.randrange(256)
        altered = random.choice([bytes(certificate), mutate_bytes(random, bytes(certificate))])
        open_channel(self.endpoint, altered).close()

    def fuzz_blob_calls(self, random: Random) -> None:
        method, request = random.choice(
            [(transfer.GET, self.wanted), (transfer.OFFER, self.offer), (transfer.PUT, self.offer)]
        )
        body = records.encode(request)
        payload = b"".join(self.sealed[digest] for digest in sorted(self.sealed))
        if random.random() < 0.7:
            body = mutate_json(random, body)
        else:
            payload = mutate_bytes(random, payload)
        raw: Any = replace(method, request=msgspec.Raw)
        pieces = [payload] if method.uploads or random.random() < 0.1 else []
        self.bugs.clear()
        try:
            with patch.object(framing, "encode_record", encode_unless_raw):
                list(self.peer.stream(raw, msgspec.Raw(body), pieces, timeout=60)[1])
        except PeerUnreachableError as error:
            raise BrokenPromiseError("a bad call is refused, not dropped") from error
        finally:
            if self.bugs:
                raise BrokenPromiseError(f"no handler fails: {self.bugs[0].exc_info}")
            intact = all(self.vault.get(digest) == blob for digest, blob in self.blobs.items())
            require(intact, "stored blobs stay whole")


def run(targets: dict[str, Callable[[Random], None]], seconds: float, seed: int) -> int:
    """Give each target an equal share of the time, and return the number of findings."""
    spent = dict.fromkeys(targets, 0.0)
    outcomes: dict[str, Counter[str]] = {name: Counter() for name in targets}
    findings = set()
    while sum(spent.values()) < seconds:
        name = min(spent, key=spent.__getitem__)
        context = f"{seed}/{name}/{outcomes[name].total()}"
        started = time.monotonic()
        try:
            targets[name](Random(context))
            outcomes[name]["accepted"] += 1
        except TdmlError:
            outcomes[name]["refused"] += 1
        except Exception as error:
            outcomes[name]["failed"] += 1
            if (finding := (name, repr(error)[:40])) not in findings:
                findings.add(finding)
                logging.exception("Finding; repeat it with --case %s", context)
        spent[name] += time.monotonic() - started
    print(f"{'target':16}{'accepted':>12}{'refused':>12}{'failed':>12}")
    for name, counts in outcomes.items():
        print(f"{name:16}{counts['accepted']:12,}{counts['refused']:12,}{counts['failed']:12,}")
    return len(findings)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fuzz the parsers of a peer's messages.")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--memory-mib", type=int, default=512, help="allowed on top of start-up")
    parser.add_argument("--case", help="run only this case, as a finding names it")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with ExitStack() as stack:
        owner = Targets(stack)
        targets = {
            name[5:]: getattr(owner, name) for name in dir(owner) if name.startswith("fuzz_")
        }
        cap_bytes = psutil.Process().memory_info().data + options.memory_mib * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes, cap_bytes))
        if options.case:
            targets[options.case.split("/")[1]](Random(options.case))
            return
        findings = run(targets, options.seconds, options.seed)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{findings} findings in {options.seconds:g} s; peak memory {peak_mib} MiB")
    sys.exit(1 if findings else 0)


if __name__ == "__main__":
    main()
