"""Read the next items on another thread, while this one computes."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
R = TypeVar("R")


def read_ahead(read: Callable[[Job], R], jobs: Iterable[Job], depth: int) -> Generator[R, None, None]:
    """``map(read, jobs)``, with up to ``depth`` results made before they are asked for.

    >>> list(read_ahead(abs, [-1, -2, -3], depth=2))
    [1, 2, 3]
    """
    if not depth:
        yield from map(read, jobs)
        return
    reader, begun = ThreadPoolExecutor(1), deque[Future[R]]()
    try:
        for job in jobs:
            begun.append(reader.submit(read, job))
            if len(begun) > depth:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        reader.shutdown(wait=False, cancel_futures=True)
