"""The rows that the owner owes one pipeline for, and how many more the open window can pay."""

import threading
import time

from tdml_client.serving.backend import QuotaError

_LEAST_RETRY_SECONDS = 1.0


class PipelineAccount:
    """It outlives the pipeline's seats, as its total does. Any thread may call it."""

    def __init__(self) -> None:
        self.accepted_rows = 0
        self._lock = threading.Lock()
        self._reserved_rows = self._payable_rows = 0
        self._window_ends = 0.0

    def open_window(self, payable_rows: int, seconds_left: float) -> None:
        with self._lock:
            self._payable_rows, self._window_ends = payable_rows, time.monotonic() + seconds_left

    def reserve(self, rows: int) -> None:
        """For a batch that is about to be sent. `settle` must follow."""
        with self._lock:
            if self.accepted_rows + self._reserved_rows + rows > self._payable_rows:
                raise QuotaError(
                    "A replica has answered all the rows that this window can pay it for.",
                    max(_LEAST_RETRY_SECONDS, self._window_ends - time.monotonic()),
                )
            self._reserved_rows += rows

    def settle(self, rows: int, *, answered: bool) -> None:
        with self._lock:
            self._reserved_rows -= rows
            self.accepted_rows += rows if answered else 0
