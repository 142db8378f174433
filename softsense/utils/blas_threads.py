"""Limits BLAS to one thread on small matrices, where synchronization costs more than the product."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController, threadpool_limits

MIN_THREADED_TAG_COUNT = 500


def select_blas_threads(tag_count: int) -> AbstractContextManager[None]:
    """Return a context in which BLAS has one thread, unless `tag_count` makes the matrices large."""
    return nullcontext() if tag_count >= MIN_THREADED_TAG_COUNT else _limit_blas_threads()


@contextmanager
def limit_native_threads() -> Iterator[None]:
    """Limit BLAS and OpenMP to one thread. Entering takes about 1 ms, so use it around long work."""
    with threadpool_limits(1):
        yield


def map_in_threads[Part, Result](work: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
    """Map `work` over `parts` in as many threads as BLAS has, which beats threading each small product."""
    threads = max((library.num_threads for library in _get_blas_libraries()), default=1)
    with ThreadPoolExecutor(threads) as pool, _limit_blas_threads():
        return list(pool.map(work, parts))


@contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Avoids threadpoolctl's `limit`, which inspects each library again and takes as long as a small fit."""
    threaded = [
        (library, threads) for library in _get_blas_libraries() if (threads := library.num_threads) > 1
    ]
    for library, _ in threaded:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, threads in threaded:
            library.set_num_threads(threads)


@cache
def _get_blas_libraries() -> Any:
    return ThreadpoolController().select(user_api="blas").lib_controllers
