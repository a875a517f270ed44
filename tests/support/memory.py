"""A check of a daemon's peak memory that does not depend on what the kernel caches."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def peak_below(daemon, limit):
    """By the end of the block, the daemon's anonymous memory must never have reached `limit`.

    The kernel's peak includes the program's own pages, which it may drop at any time. So the most
    that was seen of those is subtracted, and not what is left of them at the end.
    """
    done = threading.Event()

    def most_in_files():
        most = daemon.status("RssFile")
        while not done.wait(0.02):
            most = max(most, daemon.status("RssFile"))
        return max(most, daemon.status("RssFile"))

    with ThreadPoolExecutor(1) as pool:
        in_files = pool.submit(most_in_files)
        try:
            yield
        finally:
            done.set()
    assert daemon.status("VmHWM") - in_files.result() < limit
