"""The way in to a network."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

from tdml.core import JobError, TdmlError
from tdml_client.run import Run
from tdml_client.session import Account, Session

if TYPE_CHECKING:
    from torch import Tensor, nn

    from tdml_client.job import Job
    from tdml_client.results import Evaluation
    from tdml_client.rows import Data


class Client:
    """`account` is a private key, an `eth_account` account, or a keystore's path with `password`.

    On the dev chain it may be left out.
    """

    def __init__(
        self, rpc_url: str, contract: str, account: Account = None, *, password: str | None = None
    ) -> None:
        self._session = Session(rpc_url, contract, account, password)
        self.address = self._session.address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, job: "Job") -> Run:
        """Check and upload the job, then post it and pay. It runs on if this process ends."""
        from tdml_client.job import mode_name
        from tdml_client.preparation import prepare
        from tdml_client.submission import submit

        return Run(self._session, submit(self._session, job, mode_name(job), prepare))

    def attach(self, job_id: int) -> Run:
        """A job that was submitted before, from this machine or another."""
        self._session.watch.catch_up()
        if job_id not in (jobs := self._session.watch.ledger.jobs):
            known = f"Its jobs run from 1 to {len(jobs)}." if jobs else "It has none yet."
            raise TdmlError(f"There is no job {job_id!r} on this network. {known}")
        return Run(self._session, job_id)

    def predict(self, model: "nn.Module", data: "Data", **settings: Any) -> "Tensor":
        """The model's output for each row, in order, computed on the network.

        Every column of `data` is an input. `settings` are those of a `Job` that concern batches,
        seats, audits and money.
        """
        return self.transform(model, data, **settings)

    def transform(
        self, function: "Callable[..., Tensor]", data: "Data", **settings: Any
    ) -> "Tensor":
        """`predict` for any exportable function of tensors that treats each row alone."""
        return cast("Tensor", self._map("predict", function, data, None, settings))

    def evaluate(
        self,
        model: "nn.Module",
        data: "Data",
        *,
        loss: "Callable[..., Tensor] | None",
        **settings: Any,
    ) -> "Evaluation":
        """The model's mean loss over `data`, and its accuracy if it is a classifier."""
        return cast("Evaluation", self._map("evaluate", model, data, loss, settings))

    def close(self) -> None:
        """Drop the connections. Jobs are not affected."""
        self._session.close()

    def _map(self, mode: str, *given: Any) -> "Tensor | Evaluation":
        from tdml_client.map_jobs import map_job, prepare_map
        from tdml_client.submission import submit

        number = submit(self._session, map_job(*given), mode, partial(prepare_map, mode))
        run = Run(self._session, number)
        try:
            return run.results()
        except KeyboardInterrupt:  # nobody will come back for the results
            run.cancel()
            raise
        except TdmlError as error:
            if not isinstance(error, JobError):
                error.add_note(f"`client.attach({run.id}).results()` picks the job up again.")
            raise
