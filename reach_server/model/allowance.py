"""A limit that is met while the work is being done, before it has cost what it would."""

from reach_server.model.errors import ReachError, Reason


class Allowance:
    def __init__(self, limit: int, unit: str) -> None:
        self.left = self._limit = limit
        self._unit = unit

    def spend(self, amount: int) -> None:
        self.left -= amount
        if self.left < 0:
            message = f"Nothing was sent. The arguments need more than {self._limit} {self._unit}."
            raise ReachError(Reason.TOO_LARGE, message)
