"""One RPC URL: web3.py's HTTP provider, with its faults as TDML's errors and no secret in any."""

import io
import json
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

from tdml.chain.errors import (
    ChainError,
    RateLimitedError,
    RpcRefusedError,
    UnreachableError,
    WrongUrlError,
)
from tdml.chain.jsonrpc.answers import ErrorAnswer, unreachable
from tdml.chain.jsonrpc.log_range import LogRange
from tdml.chain.jsonrpc.throttle import Throttle
from tdml.core.proxies import is_loopback, proxy_for

CONNECT_SECONDS = 2.0

_MAX_ANSWER_BYTES = 128 << 20
_KEY_IN_HOST = re.compile(r"[0-9a-zA-Z]{32,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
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
        return self.send(request, proxies=self.proxies, **options)


class _NoResultError(Exception):
    """Carries an answer past web3, which would drop its status, its headers or its body."""

    def __init__(self, status: int, retry_after: str, body: Any) -> None:
        self.status, self.retry_after, self.body = status, retry_after, body


class Endpoint:
    """Calls skip web3's middleware and retries, which would add requests and resend others."""

    def __init__(self, rpc_url: str, answer_seconds: float, name: str = "The RPC URL") -> None:
        try:
            url = urlsplit(rpc_url)
            if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
                raise ValueError
            if re.search(r"[\s,;]", url.hostname) or re.search(r"\s", url.path + url.query):
                raise ValueError
        except ValueError:
            raise ChainError(
                f"{name} is not an http or https URL. Give one like http://127.0.0.1:8545."
            ) from None
        host = url.netloc.rpartition("@")[2]
        target = (url.path.rstrip("/") or "/") + (f"?{url.query}" if url.query else "")
        self.url = f"{url.scheme}://{host}{target}"
        # Providers put API keys in the path, the query or a subdomain. Messages name the rest.
        self.origin = f"{url.scheme}://{_KEY_IN_HOST.sub('***', host)}"
        login = [unquote(url.username or ""), unquote(url.password or "")]
        basic_auth = ":".join(login) if any(login) else None
        self.headers = urllib3.make_headers(basic_auth=basic_auth, basic_auth_encoding="utf-8")
        self.proxy = proxy_for(self.url)
        private = [*login, *_KEY_IN_HOST.findall(host.lower())]
        private += [form for part in re.split("[/?&=]", target) for form in _spellings(part)]
        private += self.proxy.login or () if self.proxy else ()
        _secrets.update(each for each in private if len(each) > 5)
        self.log_range = LogRange()
        self.calls = 0
        self._answer_seconds = answer_seconds
        self._http: dict[int, HTTPProvider] = {}

    def __repr__(self) -> str:
        return f"Endpoint({self.origin})"

    @property
    def throttle(self) -> Throttle:
        return Throttle.of(f"{self.url} {self.headers}")

    @property
    def problem(self) -> ChainError | None:
        """Why the last call failed, if it did."""
        return self.throttle.problem

    def request(self, method: str, params: Sequence[object] = ()) -> Any:
        """One try, at once. The throttle hears how it went."""
        began = time.monotonic()
        self.calls += 1
        try:
            result = self._post(method, params)
        except (UnreachableError, WrongUrlError) as error:
            local = self.proxy and is_loopback(urlsplit(self.url).hostname)
            if local and not isinstance(error, RateLimitedError):
                # A proxy on this machine may only pass calls on to one elsewhere.
                self.proxy, self._http = None, {}
                return self.request(method, params)
            closed = re.search("Connection refused|actively refused", str(error)) is not None
            self.throttle.note_failure(began, error, port_closed=closed)
            raise
        except ChainError:
            self.throttle.note_success(began)
            raise
        self.throttle.note_success(began)
        return result

    def _http_provider(self) -> HTTPProvider:
        # A forked child must not talk over its parent's sockets.
        if (provider := self._http.get(os.getpid())) is None:
            session = _Session()
            session.trust_env = False  # It would search for proxies and logins at every call.
            session.proxies = {"all": self.proxy.url} if self.proxy else {}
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
        if response.status_code != 200 or b'"result"' not in body:
            try:
                parsed = json.loads(body)
            except (ValueError, RecursionError):
                parsed = body[:300].decode(errors="replace")
            retry_after = response.headers.get("Retry-After", "")
            raise _NoResultError(response.status_code, retry_after, parsed)

    def _post(self, method: str, params: Sequence[object]) -> Any:
        # The libraries' errors quote the URL, so none is passed on or chained.
        try:
            answer: Any = self._http_provider().make_request(RPCEndpoint(method), params)
            if isinstance(answer, dict) and "result" in answer and not answer.get("error"):
                return answer["result"]
            raise _NoResultError(200, "", answer)
        except _NoResultError as error:
            failure = self._explain(method, params, error)
        except (requests.ReadTimeout, urllib3.exceptions.ReadTimeoutError):
            failure = self._unreachable(f"no answer in {self._answer_seconds:g} s")
        except (OSError, urllib3.exceptions.HTTPError) as error:
            cause = r"(?:\[(?:Errno -?\d+|WinError \d+|SSL[^]]*)\]|(?=Tunnel)) ?([^'\"()]+)"
            found = re.search(cause, str(error))
            failure = self._unreachable(found[1].strip() if found else "the connection failed")
        except (ValueError, RecursionError):
            failure = self._explain(method, params, _NoResultError(200, "", ""))
        raise failure

    def _explain(self, method: str, params: Sequence[Any], answer: _NoResultError) -> ChainError:
        failure: dict[str, Any]
        match answer.body:
            case {"error": dict(failure)} | [{"error": dict(failure)}]:
                from_node = answer.status == 200 or "code" in failure
            case {"code": int(), "message": str()}:
                failure, from_node = answer.body, True
            case other:
                failure, from_node = {"message": other}, False
        query = params[0] if method == "eth_getLogs" and params else {}
        return ErrorAnswer(
            self.origin if from_node else self._route,
            method,
            _redact(str(failure.get("message", "")))[:300],
            from_node,
            answer.status,
            failure.get("code"),
            failure.get("data"),
            answer.retry_after,
            spans_blocks=query.get("fromBlock") != query.get("toBlock"),
        ).as_error()

    def _unreachable(self, cause: str) -> UnreachableError:
        return unreachable(self._route, _redact(cause))

    @property
    def _route(self) -> str:
        if self.proxy is None:
            return self.origin
        return f"{self.origin} (through the proxy {self.proxy.origin}, which NO_PROXY can skip)"


def _spellings(part: str) -> tuple[str, ...]:
    """Of a part of a URL: as it was given, as it is sent, and as the server reads it."""
    sent = requests.utils.requote_uri(re.sub("%[0-9a-fA-F]{2}", lambda code: code[0].upper(), part))
    return part, sent, unquote(part)


def _redact(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = _redact(record.getMessage()), ()
    return True


for _name in (HTTPProvider.logger.name, "urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_name).addFilter(_redact_record)
