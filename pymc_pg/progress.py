"""Log messages during slow operations."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

LOG_DELAY_SECONDS = 2.0

_log = logging.getLogger("pymc.pg")  # a child of PyMC's logger, so that it inherits that level


@contextmanager
def log_progress(activity: str) -> Iterator[None]:
    """Log `activity` at growing intervals for as long as the block runs. A short block logs nothing."""
    done, start = threading.Event(), time.monotonic()

    def log_until_done() -> None:
        while not done.wait(max(LOG_DELAY_SECONDS, time.monotonic() - start)):
            _log.info("%s (%.0f s so far)", activity, time.monotonic() - start)

    logging_thread = threading.Thread(target=log_until_done)
    logging_thread.start()
    try:
        yield
    finally:
        done.set()
        logging_thread.join()
