"""web3.py's HTTP provider, with its faults turned into TDML's errors and no secret in any."""

import io
import logging
import os
import re
import ssl
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
import urllib3
from web3 import HTTPProvider
from web3.types import RPCEndpoint

from tdml.chain.errors import ChainError, RevertError, RpcRefusedError, UnreachableError
from tdml.core.retry import retry

CONNECT_SECONDS = 2.0

_RETRY_SECONDS = 1.5
_MAX_ANSWER_BYTES = 128 << 20
_TRANSIENT_CODES = (-32603, -32005, -32002, 429)
_TRANSIENT = re.compile(
    r"header not found|unknown block|time[d ]*out|try again|rate.?limit|too many requests|"
    r"temporar|unavailable|busy|in progress",
    re.IGNORECASE,
)
_LASTING = re.compile(
    r"range|results|too (large|big|many (logs|blocks))|size|nonce|underpriced|funds|already|"
    r"out ?of ?gas|evm error",
    re.IGNORECASE,
)
_ERROR_OBJECT = re.compile(rb'"error"\s*:\s*\{')
_secrets: set[str] = set()


class _Session(requests.Session):
    """For one URL and one set of headers. Preparing those anew would be a third of each call."""

    _prepared: requests.PreparedRequest | None = None

    def post(self, url: Any, data: Any = None, json: Any = None, **options: Any) -> Any:
        if self.cookies:  # such as a load balancer's, which can change with any answer
            return super().post(url, data, json, **options)
        headers = options.pop("headers", None)
        if self._prepared is None:
            self._prepared = self.prepare_request(requests.Request("POST", url, headers))
        request = self._prepared.copy()
        request.body = data
        request.prepare_content_length(data)
        return self.send(request, proxies={}, **options)


class Provider:
    """Calls skip web3's middleware and retries, which would add requests and resend others."""

    def __init__(self, rpc_url: str, answer_seconds: float) -> None:
        try:
            url = urlsplit(rpc_url.strip())
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError
        except ValueError:
            raise ChainError(
                "The RPC URL is not an http or https URL. Give one like http://127.0.0.1:8545."
            ) from None
        # Providers put API keys in the path and the query, so messages name the origin alone.
        self.origin = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        target = (url.path.rstrip("/") or "/") + (f"?{url.query}" if url.query else "")
        self.url = self.origin + target
        login = [unquote(url.username or ""), unquote(url.password or "")]
        basic_auth = ":".join(login) if any(login) else None
        self.headers = urllib3.make_headers(basic_auth=basic_auth, basic_auth_encoding="utf-8")
        _secrets.update(each for each in login + re.split("[/?&=]", target) if len(each) > 5)
        self._answer_seconds = answer_seconds
        self._http: dict[int, HTTPProvider] = {}

    def request(self, method: str, params: Sequence[object] = ()) -> Any:
        """The JSON result of one call. It may be sent more than once, so it must be idempotent."""
        deadline = time.monotonic() + _RETRY_SECONDS
        return retry(
            lambda: self._result(method, self._post(method, params)),
            on=UnreachableError,
            stop_if=lambda _: time.monotonic() > deadline,
            pause_seconds=0.02,
            max_pause_seconds=0.3,
        )

    def _http_provider(self) -> HTTPProvider:
        # A forked child must not talk over its parent's sockets.
        if (provider := self._http.get(os.getpid())) is None:
            session = _Session()
            session.trust_env = False  # It would search for proxies and logins at every call.
            trusted = ssl.get_default_verify_paths()  # The system's, which may add a private CA.
            session.verify = trusted.cafile or trusted.capath or True
            session.headers.update(self.headers)
            session.hooks["response"].append(self._read_body)
            options = {"timeout": (CONNECT_SECONDS, self._answer_seconds), "allow_redirects": False}
            provider = HTTPProvider(self.url, options, session, exception_retry_configuration=None)
            self._http = {os.getpid(): provider}
        return provider

    def _read_body(self, response: requests.Response, **_: object) -> None:
        body = response.raw.read(_MAX_ANSWER_BYTES + 1, decode_content=True)
        if len(body) > _MAX_ANSWER_BYTES:
            response.close()
            raise RpcRefusedError(f"{self.origin} sent over {_MAX_ANSWER_BYTES} bytes.")
        response.raw = io.BytesIO(body)
        if response.status_code != 200 and b'"jsonrpc"' in body and _ERROR_OBJECT.search(body):
            response.status_code = 200  # web3 would drop the node's own reason.

    def _post(self, method: str, params: Sequence[object]) -> Any:
        # The libraries' errors quote the URL, so none is passed on or chained.
        try:
            return self._http_provider().make_request(RPCEndpoint(method), params)
        except requests.HTTPError as error:
            status = error.response.status_code if error.response is not None else 500
            cause = f"HTTP status {status}"
            if status < 500 and status not in (408, 429):
                raise self._not_a_node(cause) from None
        except (requests.ReadTimeout, urllib3.exceptions.ReadTimeoutError):
            cause = f"no answer in {self._answer_seconds:g} s"
        except (OSError, urllib3.exceptions.HTTPError) as error:
            found = re.search(r"\[(?:Errno -?\d+|SSL[^]]*)\] ([^'\"()]+)", str(error))
            cause = _redact(found[1].strip()) if found else "the connection failed"
        except (ValueError, RecursionError):
            raise self._not_a_node("something other than JSON") from None
        raise self._unreachable(cause)

    def _result(self, method: str, answer: Any) -> Any:
        match answer:
            case {"error": dict(failure)}:
                reason = _redact(str(failure.get("message", "")))[:300]
            case {"result": result}:
                return result
            case _:
                raise self._not_a_node("no JSON-RPC result")
        if failure.get("code") == 3 or "revert" in reason.lower():
            raise RevertError(f"The contract refused the call: {reason}.", _revert_data(failure))
        transient = failure.get("code") in _TRANSIENT_CODES or _TRANSIENT.search(reason)
        if transient and not _LASTING.search(reason):
            raise self._unreachable(f"it keeps answering {method} with {reason!r}")
        raise RpcRefusedError(f"The chain at {self.origin} refused {method}: {reason}.", reason)

    def _unreachable(self, cause: str) -> UnreachableError:
        return UnreachableError(
            f"Cannot reach the chain at {self.origin}: {cause}. "
            "Check that it is running and that the RPC URL is right."
        )

    def _not_a_node(self, answer: str) -> RpcRefusedError:
        return RpcRefusedError(
            f"{self.origin} answered with {answer}. "
            "Check that the RPC URL names an Ethereum node, and any key in it."
        )


def _revert_data(failure: dict[str, Any]) -> bytes:
    data = failure.get("data")
    data = data.get("data") if isinstance(data, dict) else data
    found = re.search(r"0x((?:[0-9a-fA-F]{2})*)\Z", data) if isinstance(data, str) else None
    return bytes.fromhex(found[1]) if found else b""


def _redact(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = _redact(record.getMessage()), ()
    return True


for _name in (HTTPProvider.logger.name, "urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_name).addFilter(_redact_record)
