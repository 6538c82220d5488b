"""Read the next items on other threads, while this one computes."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
R = TypeVar("R")


def read_ahead(
    read: Callable[[Job], R], jobs: Iterable[Job], depth: int, threads: int = 1
) -> Generator[R, None, None]:
    """``map(read, jobs)``, with up to ``depth`` results made before they are asked for.

    Once the generator is closed, no thread is reading any more.

    >>> list(read_ahead(abs, [-1, -2, -3], depth=2))
    [1, 2, 3]
    """
    if not depth:
        yield from map(read, jobs)
        return
    readers = ThreadPoolExecutor(threads)
    begun = deque[Future[R]]()
    try:
        for job in jobs:
            begun.append(readers.submit(read, job))
            if len(begun) > depth:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        readers.shutdown(cancel_futures=True)
