"""The way in to a network."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast
from weakref import WeakSet, WeakValueDictionary

from tdml.core import JobError, TdmlError
from tdml_client.deployments import Deployments
from tdml_client.following.round_choice import check_choice
from tdml_client.run import Run, extension_of
from tdml_client.session import Account, Session

if TYPE_CHECKING:
    from torch import Tensor, nn

    from tdml_client.data.rows import Data
    from tdml_client.job import Job
    from tdml_client.quotes import Quote
    from tdml_client.results import Evaluation
    from tdml_client.serving.service import Service


class Client:
    """`account` is a private key, an `eth_account` account, or a keystore's path with `password`.

    On the dev chain it may be left out, and so may `contract`. On a network that was upgraded,
    `contract` can be either deployment's.

    `rpc_url` may be a list of URLs of one chain, which stand in for each other in that order.
    `max_fee` is the most that a unit of gas may cost, such as "50 gwei"; by default 500 gwei.
    `confirmations` is how many blocks must follow an event before it counts. By default that is 0
    with play money, and otherwise 2, or six seconds' worth if that is more.
    """

    def __init__(
        self,
        rpc_url: str | Sequence[str],
        contract: str | None = None,
        account: Account = None,
        *,
        password: str | None = None,
        max_fee: int | str | None = None,
        confirmations: int | None = None,
    ) -> None:
        self._session = Session(
            rpc_url, contract, account, password, max_fee=max_fee, confirmations=confirmations
        )
        self._deployments = Deployments(self._session)
        self.address = self._session.address
        self._submitted = WeakValueDictionary[int, Run]()
        self._services: WeakSet[Service] = WeakSet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def quote(self, job: "Job") -> "Quote":
        """What the job would cost on this network now, and how long it would take.

        It reads the model and the data as `submit` does. Nothing is uploaded or paid.
        """
        from tdml_client.quotes import quote

        _check_is_job("quote", job)
        return quote(self._deployments, job)

    def submit(self, job: "Job") -> Run:
        """Check and upload the job, then post it and pay. It runs on if this process ends.

        Several threads may submit at once. They take turns to export their models.
        """
        from tdml_client.job import mode_name
        from tdml_client.preparation import prepare
        from tdml_client.pretrained import originals_of
        from tdml_client.submission import submit

        _check_is_job("submit", job)
        session = self._deployments.for_job(job, mode_name(job))
        posted = submit(session, job, mode_name(job), prepare)
        self._submitted[posted.id] = run = Run(
            *(session, posted.id, posted.metrics, job.keep),
            vaults=posted.vaults,
            originals=originals_of(job),
        )
        return run

    def extend(
        self,
        job_id: int | Run,
        rounds: int,
        *,
        budget: int | str | None = None,
        metrics: Mapping[str, Callable[..., Any]] | None = None,
    ) -> Run:
        """Submit a job that goes on for so many rounds from where an ended one stopped.

        It has that job's settings, last model, optimizer state, batches and last learning rate.
        By default its budget is the old one's, in proportion to the rounds.
        """
        old = (
            job_id
            if isinstance(job_id, Run)
            else self._submitted.get(job_id) or self.attach(job_id)
        )
        run = extension_of(old, rounds, budget, metrics, self._deployments.for_extension)
        self._submitted[run.id] = run
        return run

    def attach(
        self,
        job_id: int,
        *,
        metrics: Mapping[str, Callable[..., Any]] | None = None,
        keep: str | None = None,
    ) -> Run:
        """A job that was submitted before, from this machine or another.

        A job's `metrics` never travel, so give them again, or give others. `keep` is the job's
        own unless it is given. If two deployments have a job of this number, it is the account's
        own, or else that of the `contract` that the client was given.
        """
        session, job = self._deployments.holding(job_id)
        scorer = None
        if metrics is not None:
            from tdml_client.following.metrics import Metrics

            if (owner := job.client) != self.address:
                raise TdmlError(
                    f"Metrics need the model and the rows of job {job_id}, which only its owner "
                    f"can read. That is {owner}, and this account is {self.address}."
                )
            scorer = Metrics(metrics)
        if keep is not None:
            check_choice("keep", keep)
        return Run(session, job_id, scorer, keep)

    def predict(self, model: "nn.Module", data: "Data", **settings: Any) -> "Tensor":
        """The model's output for each row, in order, computed on the network.

        Every column of `data` is an input. `settings` are those of a `Job` that concern batches,
        arithmetic, seats, audits and money.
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

    def serve(
        self,
        model: "nn.Module | Run | int",
        *,
        example: "Data" = None,
        replicas: int = 1,
        **settings: Any,
    ) -> "Service":
        """Serve a model on hired replicas, behind a gateway in this process.

        `example` is a few rows of its inputs. In place of both, give a job that trained a model.
        It returns once the replicas answer. docs/reference/sdk.md lists the `settings`.
        """
        from tdml_client.serving.launch import launch
        from tdml_client.serving.service import start

        source = self.attach(model) if isinstance(model, int) else model
        service = launch(self._deployments.for_service(), source, example, replicas, settings)
        self._services.add(service)
        start(service)
        return service

    def close(self) -> None:
        """End this client's services, and drop the connections. Jobs are not affected."""
        with ExitStack() as stack:
            stack.callback(self._deployments.close)
            for service in self._services:
                stack.callback(service.close)

    def _map(self, mode: str, *given: Any) -> "Tensor | Evaluation":
        from tdml_client.map_jobs import map_job, prepare_map
        from tdml_client.submission import submit

        session = self._deployments.for_job(job := map_job(*given), mode)
        run = Run(session, submit(session, job, mode, partial(prepare_map, mode)).id)
        try:
            return run.results()
        except KeyboardInterrupt:  # nobody will come back for the results
            run.cancel()
            raise
        except TdmlError as error:
            if not isinstance(error, JobError):
                error.add_note(f"`client.attach({run.id}).results()` picks the job up again.")
            raise


def _check_is_job(method: str, job: object) -> None:
    from tdml_client.job import Job

    if not isinstance(job, Job):
        raise JobError(
            f"{method} takes a Job, and got a {type(job).__name__}. Make one with "
            "Job(model, ...), Job.from_trainer(trainer) or Job.from_lightning(module, ...)."
        )
