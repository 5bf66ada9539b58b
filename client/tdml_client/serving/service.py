"""A model that is being served: a gateway here, in front of replicas on the network."""

import atexit
import logging
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from torch import Tensor

from tdml.core import JobError, TdmlError
from tdml.core.temporary import TemporaryFolder
from tdml.graph.export.structure import leaves_of
from tdml.serving.signature import Signature
from tdml_client.following.waiting import Waiter
from tdml_client.run import Run
from tdml_client.serving.convictions import Conviction
from tdml_client.serving.errors import UnavailableError
from tdml_client.serving.gateway import Gateway
from tdml_client.serving.preparation import PreparedService
from tdml_client.serving.replica_set import ReplicaSet
from tdml_client.serving.served_model import input_name
from tdml_client.session import Session
from tdml_client.submission import Posted

_STRAGGLER_SECONDS = 60.0
"""Once one replica is up, the others get so long, and again as long as that one took."""
_LEAST_ANSWER_SECONDS = 60.0
_TICK_SECONDS = 0.05

_log = logging.getLogger("tdml")


class Service:
    """`Client.serve` makes one. It runs until it is closed, its `duration` is over, or this
    process ends. Any thread may use it.
    """

    def __init__(
        self,
        session: Session,
        posted: Posted,
        made: PreparedService,
        gateway: Gateway,
        timeout: float,
    ) -> None:
        self.id, self.name, self.url = posted.id, gateway.name, gateway.url
        self.duration = made.seconds
        """The most seconds for which it runs."""
        self._run, self._gateway = Run(session, posted.id), gateway
        self._waiter = Waiter(session, posted.id)
        self._signature = Signature.of(spec := made.prepared.spec)
        self._wanted, self._staffable = made.service.replicas, made.staffable
        self._folder = TemporaryFolder("service")
        self._replicas = ReplicaSet(
            *(session, posted.id, posted.vaults, spec, gateway),
            replicas=self._wanted,
            folder=self._folder.path,
            answer_seconds=max(_LEAST_ANSWER_SECONDS, 2 * timeout),
        )
        self._timer = threading.Timer(min(self.duration, threading.TIMEOUT_MAX), self._expire)
        self._timer.daemon = True
        self._closing, self._closed = threading.Lock(), False

    def __repr__(self) -> str:
        state = "ended" if self._closed or self._replicas.ended else f"replicas={self.replicas}"
        return f"Service(id={self.id}, name={self.name!r}, url={self.url!r}, {state})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def replicas(self) -> int:
        """How many take requests now."""
        return len(self._replicas.replicas)

    @property
    def convictions(self) -> tuple[Conviction, ...]:
        """The nodes that were caught in a wrong answer, with the requests that each answered."""
        return self._replicas.convictions

    @property
    def cost(self) -> int:
        """What the windows that have closed are paid, in wei. A convict is paid nothing."""
        job = self._waiter.job
        if job.settled:
            return sum(job.payouts.values())
        return sum(wei for who, wei in job.earned.items() if who not in job.convicted)

    def predict(self, rows: Any, *, id: str | None = None) -> Any:
        """The model's output for any number of rows, which are given as the example was.

        That is a tensor, a tuple or a dict, as from the model. A conviction lists it by `id`.
        """
        try:
            outputs = self._gateway.predict(self._inputs_in(rows), id)
        except UnavailableError as error:
            if self._closed:
                raise UnavailableError(
                    f"The service of job {self.id} is not running. It was closed, by you, the end "
                    "of its `with` block or its duration. Start another with client.serve."
                ) from None
            raise UnavailableError(f"{error} {self._replicas.waiting}".strip()) from None
        return _as_returned(outputs)

    def scale(self, replicas: int, *, wait: bool = True) -> None:
        """Hire or let go of replicas, up to `max_replicas`. No request is lost.

        With `wait`, it raises `TimeoutError` if that takes longer than the `hire_timeout`. The
        validator goes on trying.
        """
        self._replicas.scale(replicas)
        self._wanted = replicas
        if wait and not self._reaches(replicas, seconds := self._waiter.job.terms.hire_timeout):
            raise TimeoutError(
                f"After {seconds:,} s the service has {self.replicas} replicas, and not "
                f"{replicas}. {self._replicas.waiting}".strip()
            )

    def close(self) -> None:
        """Answer the open requests, let the last audits finish, and end the job.

        It does not wait for the appeal window. `wait` does, and collects the refund.
        """
        with self._closing:
            if self._closed:
                return
            self._closed = True
            self._timer.cancel()
            atexit.unregister(self.close)
            try:
                self._gateway.close()
            finally:
                with suppress(TdmlError):  # the validator ends it anyway, once it is told to
                    self._run.cancel()
                self._replicas.close()
            with suppress(TdmlError):  # the chain keeps it for the next try
                self._waiter.collect_refund()

    def wait(self, timeout: float | None = None) -> int:
        """Wait until the service has ended and is settled, collect the refund, and give the cost.

        After `timeout` seconds it raises `TimeoutError`.
        """
        self._waiter.settled(timeout)
        self.close()
        return self.cost

    def _start(self) -> None:
        """Whatever interrupts it ends the job."""
        self._replicas.start()
        atexit.register(self.close)
        try:
            self._gateway.start()
            began = time.monotonic()
            # The waiter winds the job up if the validator does not staff it in time.
            self._waiter.until(lambda _: self._replicas.replicas or self._replicas.ended)
            self._replicas.wait_ready()
            self._timer.start()
            if not self._reaches(self._staffable, _STRAGGLER_SECONDS + time.monotonic() - began):
                _log.warning(
                    "Job %d starts with %d of its %d replicas. %s",
                    *(self.id, self.replicas, self._wanted, self._replicas.waiting),
                )
        except BaseException:
            self.close()
            raise

    def _reaches(self, replicas: int, seconds: float) -> bool:
        """Also true with more, while that many are still wanted."""
        give_up = time.monotonic() + seconds
        while not min(replicas, self._wanted) <= self.replicas <= self._wanted:
            if ended := self._replicas.ended:
                raise JobError(f"The service of job {self.id} has ended. {ended}")
            if time.monotonic() > give_up:
                return False
            time.sleep(_TICK_SECONDS)
        return True

    def _until_ended(self) -> str | None:
        """Why it ended, unless it was closed or its time was over."""
        self._waiter.until(lambda _: self._closed or self._replicas.ended)
        return None if self._closed else f"The service ended early. {self._replicas.ended}"

    def _expire(self) -> None:
        left_seconds = self.duration
        while (left_seconds := left_seconds - threading.TIMEOUT_MAX) > 0:  # 49 days on Windows
            if self._timer.finished.wait(min(left_seconds, threading.TIMEOUT_MAX)):
                return
        _log.warning("Job %d: the service's duration of %.0f s is over.", self.id, self.duration)
        self.close()

    def _inputs_in(self, rows: Any) -> Mapping[str, Any]:
        names = list(self._signature.inputs)
        if len(names) == 1 and not isinstance(rows, Mapping | tuple):
            return {names[0]: rows}
        columns = leaves_of(rows, lambda value: isinstance(value, Mapping))
        return {input_name(column, len(columns)): value for column, value in columns.items()}


def start(service: Service) -> None:
    """For `Client.serve`, once the client knows of it. Users only meet a service that has begun."""
    service._start()


def _as_returned(outputs: dict[str, Tensor]) -> Any:
    if outputs.keys() == {"output"}:
        return outputs["output"]
    if all(re.fullmatch(r"output_\d+", name) for name in outputs):
        return tuple(outputs[name] for name in sorted(outputs, key=lambda name: (len(name), name)))
    return outputs
