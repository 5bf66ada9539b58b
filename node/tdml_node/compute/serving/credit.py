"""How many rows a stage answers before the owner has signed for them."""

import threading

from tdml.serving.answers import SignedRequest


class Credit:
    """Any thread may call it. Totals are the pipeline's, since the service began."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.tally: SignedRequest | None = None
        """The owner's request with the highest `accepted_rows`."""
        self._accepted = self._answered = self._limit_rows = 0
        self._payable: int | None = None

    @property
    def in_window(self) -> bool:
        return self._payable is not None

    def open_window(self, rows_paid: int, rows_payable: int, limit_rows: int) -> None:
        """What is owed is forgiven, or each answer that a cut stream lost would count for good."""
        with self._lock:
            self._answered, self._payable = max(self._accepted, rows_paid), rows_payable
            self._limit_rows = limit_rows

    def close_window(self) -> None:
        with self._lock:
            self._payable = None

    def note(self, signed: SignedRequest) -> None:
        """Call it only for a request that bears the owner's signature."""
        with self._lock:
            if self.tally is None or signed.request.accepted_rows > self._accepted:
                self.tally, self._accepted = signed, signed.request.accepted_rows
                self._answered = max(self._answered, self._accepted)

    def take(self, rows: int) -> str | None:
        """Count the rows as answered, or say why they must be refused."""
        with self._lock:
            if self._payable is None:
                return "is not in an open window"
            if self._answered + rows > self._accepted + self._limit_rows:
                owed = self._answered - self._accepted
                return f"has answered {owed:,} rows that the owner has not acknowledged"
            # The limit is added because the owner may see a new window before this node does.
            if self._answered + rows > self._payable + self._limit_rows:
                return "has answered all the rows that this window can pay for"
            self._answered += rows
            return None

    def give_back(self, rows: int) -> None:
        """For rows that were taken, and then not answered."""
        with self._lock:
            self._answered = max(self._answered - rows, self._accepted)
