"""Mapping a function over worker processes that never outlive their command.

`ProcessPoolExecutor` cannot stop a worker in the middle of a task, and hangs if one dies while it sends a result.
Here each worker has a pipe of its own, so it can be killed at any moment.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, TypeVar

from megasp.errors import ConfigError

T = TypeVar("T")
R = TypeVar("R")


def map_in_order(function: Callable[[T], R], tasks: Iterable[T], workers: int) -> Generator[R, None, None]:
    """Yield the results, with at most two tasks in memory for each worker. Closing the generator ends the workers."""
    if workers == 1:
        yield from map(function, tasks)
        return
    context = multiprocessing.get_context("spawn")
    processes: list[BaseProcess] = []
    idle: SimpleQueue[Connection] = SimpleQueue()

    def start_worker() -> None:
        parent_end, worker_end = context.Pipe()
        with worker_end:
            process = context.Process(target=_serve, args=(worker_end, function), daemon=True)
            process.start()
            processes.append(process)
        idle.put(parent_end)

    def run_on_idle_worker(task: T) -> R:
        connection = idle.get()
        try:
            connection.send(task)
            result, error = connection.recv()
        except (EOFError, OSError):
            raise ConfigError("A worker was killed, most likely for lack of memory. Lower --workers.") from None
        finally:
            idle.put(connection)
        if error:
            raise error
        return result

    threads = ThreadPoolExecutor(workers)
    pending: deque[Future[R]] = deque()
    try:
        for task in tasks:
            if len(processes) < workers:
                start_worker()
            pending.append(threads.submit(run_on_idle_worker, task))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for process in processes:
            process.kill()
        threads.shutdown(cancel_futures=True)
        for process in processes:
            process.join()


def _serve(connection: Connection, function: Callable[[Any], Any]) -> None:
    """A worker's main loop: answer each task with a result or an exception."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent acts on it.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        while True:
            task = connection.recv()
            answer: tuple[Any, Exception | None]
            try:
                answer = function(task), None
            except Exception as error:
                answer = None, error
            connection.send(answer)
    except (EOFError, OSError):  # The parent is gone.
        return


def _end_with_parent() -> None:
    """Exit when the parent does, even in the middle of a task."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
