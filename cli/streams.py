"""Standard streams that are closed or full must not change what an exit code means."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import Any


class _Output(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            raise
        except OSError as error:
            if os.name == "nt" and error.errno == errno.EINVAL:  # how Windows reports a closed pipe
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
            if self.fileno() == 2:  # messages that nobody can read are no reason to fail
                return len(data)
            raise OSError(error.errno, error.strerror, "standard output") from None


@contextlib.contextmanager
def dependable_streams() -> Iterator[None]:
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        stream = getattr(sys, name)
        if stream is None:
            # Otherwise the next file that is opened would get this number, and with it stray messages.
            os.dup2(os.open(os.devnull, os.O_RDONLY), number)
        if number and not (stream and stream.isatty()):
            buffer = io.BufferedWriter(_Output(number, "w", closefd=False))
            encoding = stream and stream.encoding
            setattr(sys, name, io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True))
    try:
        yield
    finally:
        for number, stream in ((1, sys.stdout), (2, sys.stderr)):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and then exit with 120
                os.dup2(os.open(os.devnull, os.O_WRONLY), number)
