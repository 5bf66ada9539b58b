"""Flower, in an environment of its own that borrows this one's PyTorch."""

import tempfile
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.speed import harness, peers
from benchmarks.speed.throttle import free_port
from benchmarks.speed.workload import Workload

VERSION = "1.42.0"

_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def run(workload: Workload, variables: Mapping[str, str] = {}) -> harness.Timeline:
    python = peers.install("flower", f"flwr=={VERSION}")
    with tempfile.TemporaryDirectory() as folder:
        _write_certificate(Path(folder))
        arguments = str(free_port()), folder
        return harness.run("flower_server", workload, arguments, python, {**_OFFLINE, **variables})


def _write_certificate(folder: Path) -> None:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=flower")
    lifetime = now - timedelta(days=1), now + timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, *lifetime)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "certificate.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )
