"""Repeats a request for as long as its failure may pass."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import httpx

from imgbuild import tasks

T = TypeVar("T")

_LONGEST_PAUSE = 60.0
_LASTING_SERVER_ERRORS = (501, 505)


class Transient(Exception):
    """A failure that another attempt may not meet."""

    def __init__(self, reason: str, response: httpx.Response | None = None) -> None:
        super().__init__(reason)
        self.response = response


def is_transient_status(status: int) -> bool:
    return status in (408, 425, 429) or (500 <= status < 600 and status not in _LASTING_SERVER_ERRORS)


def is_transient(error: Exception) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return is_transient_status(error.response.status_code)
    if isinstance(error, httpx.TransportError):
        refused = "CERTIFICATE" in str(error) or str(error).startswith("407")
        return not (refused or isinstance(error, httpx.UnsupportedProtocol))
    return isinstance(error, Transient)


def retrying(
    attempt: Callable[[], T],
    pauses: Sequence[float],
    *,
    progress: Callable[[], int] = lambda: 0,
    on_failure: Callable[[Exception, float], None] = lambda error, pause: None,
) -> T:
    """Call `attempt` again after each pause, or as Retry-After says, and in the end raise its last failure.

    An attempt that makes more `progress` than any before starts the pauses over. `on_failure` hears of each
    failure that will be retried, and may raise.
    """
    left: Iterator[float] = iter(pauses)
    furthest = progress()
    while True:
        tasks.check_stopped()
        try:
            return attempt()
        except (httpx.HTTPError, Transient) as error:
            if progress() > furthest:
                left, furthest = itertools.chain([0.0], pauses), progress()
            elif isinstance(error, httpx.TimeoutException):
                left = itertools.islice(left, 2)  # Each further try costs a whole timeout.
            planned, asked = next(left, None), _retry_after(error)
            if planned is None or asked > _LONGEST_PAUSE or not is_transient(error):
                raise
            pause = max(planned, asked)
            on_failure(error, pause)
        tasks.sleep(pause)


def _retry_after(error: Exception) -> float:
    response = error.response if isinstance(error, httpx.HTTPStatusError | Transient) else None
    asked = response.headers.get("Retry-After", "") if response is not None else ""
    return float(asked) if asked.isdecimal() else 0
