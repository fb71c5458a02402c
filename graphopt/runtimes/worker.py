"""The process that the runtimes run in, so that their crashes and hangs are ours to report.

A request is a pickled function and its arguments. The function gets the `Worker` first.
"""

from __future__ import annotations

import os
import pickle
import queue
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from graphopt.errors import GraphoptError
from graphopt.runtimes.session import Program, RunError, Session
from graphopt.runtimes.settings import Feed


@dataclass(slots=True)
class Worker:
    session: Session | None = None
    #: Values that stay here between requests, by input set and name.
    values: list[dict[str, Any]] = field(default_factory=list)

    def load(
        self, program: Program, provider: str | None, custom_ops: tuple[Path, ...], optimize: bool
    ) -> None:
        self.unload()
        self.session = Session(program, provider, custom_ops, thread_count(), optimize)

    def unload(self) -> None:
        self.session = None

    def run(self, feed: Feed, names: Iterable[str] | None = None) -> dict[str, Any]:
        assert self.session is not None
        return self.session.run(feed, names)


def thread_count() -> int:
    """onnxruntime's own count (0) ignores the cores that this process is confined to."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return allowed if allowed < (os.cpu_count() or 0) else 0


def read_messages(stream: IO[bytes], inbox: queue.SimpleQueue[Any]) -> None:
    """Pass on each message, until the other process closes the stream or dies."""
    try:
        while True:
            inbox.put(pickle.load(stream))
    except (EOFError, OSError, ValueError, pickle.UnpicklingError):
        return


def serve() -> None:
    # On Windows a read that waits on standard input blocks whoever else asks about that handle, as a DLL
    # does while it loads. Importing torch would then hang, so the requests move to another descriptor.
    incoming, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)  # what a library prints must not mix with the replies
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            read_messages(incoming, requests)
        finally:
            os._exit(0)  # at once, even in the middle of a run: nobody waits for its result

    import onnxruntime  # noqa: F401 - now, while the parent is busy with something else

    threading.Thread(target=listen, daemon=True).start()
    worker = Worker()
    while True:
        function, arguments = requests.get()
        reply: tuple[Any, GraphoptError | None]
        try:
            reply = function(worker, *arguments), None
        except MemoryError:
            reply = None, RunError("there is not enough memory")
        except GraphoptError as error:
            reply = None, error
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        del arguments, reply
