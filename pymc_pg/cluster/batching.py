"""Join the requests of several threads, so that they share one round trip."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager


class RequestBatcher[Request, Response]:
    """Calls `send` once every registered thread has a request. With none registered, it calls `send` at once."""

    def __init__(self, send: Callable[[Sequence[Request]], Sequence[Response]]) -> None:
        self._send, self._lock, self._thread_count = send, threading.Lock(), 0
        self._pending: list[tuple[Request, Future[Response]]] = []

    @contextmanager
    def register_thread(self) -> Iterator[None]:
        """Make other threads wait for this one's next request, for the duration of the block."""
        with self._lock:
            self._thread_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._thread_count -= 1
            self._send_if_complete()

    def submit_request(self, request: Request) -> Response:
        future: Future[Response] = Future()
        with self._lock:
            self._pending.append((request, future))
        self._send_if_complete()
        return future.result()

    def _send_if_complete(self) -> None:
        with self._lock:
            if len(self._pending) < max(1, self._thread_count):
                return
            batch, self._pending = self._pending, []
        try:
            responses = self._send([request for request, _ in batch])
        except BaseException as error:
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), response in zip(batch, responses, strict=True):
                future.set_result(response)
