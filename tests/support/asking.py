"""Ask a real runtime to run models, in a process that may crash and may belong to another environment."""

import os
import pickle
import runpy
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

DRIVERS = Path(__file__).parent.parent.parent / "graphopt" / "runtimes" / "targets" / "drivers.py"
SECONDS = 30


class Asked:
    def __init__(self, runtime, python=sys.executable):
        self._folder = tempfile.TemporaryDirectory()
        self._command = [python, __file__, runtime, os.path.join(self._folder.name, "model.onnx")]
        self._start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()
        self._folder.cleanup()

    def _stop(self):
        self._process.kill()
        self._process.communicate()

    def _start(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(self._command, **pipes)
        self.release = pickle.load(self._process.stdout)

    def run(self, model, outputs, feeds, seconds=SECONDS):
        """The results for each feed, or else a message. `model` is a file's path or its bytes."""
        timer = threading.Timer(seconds, self._process.kill)
        timer.start()
        try:
            pickle.dump((model, outputs, feeds), self._process.stdin, 4)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self._stop()
            self._start()
            return "it crashed or hung"
        finally:
            timer.cancel()

    def verdict(self, probe):
        results = self.run(probe.model, probe.outputs, probe.feeds)
        return "refused" if isinstance(results, str) else "right" if probe.agrees(results) else "wrong"


def _serve(runtime, scratch):
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.environ["RUST_BACKTRACE"] = "0"
    driver = runpy.run_path(str(DRIVERS))["DRIVERS"][runtime]
    reply = driver.release()
    while True:
        pickle.dump(reply, replies, 4)
        replies.flush()
        model, outputs, feeds = pickle.load(sys.stdin.buffer)
        if isinstance(model, bytes):
            Path(scratch).write_bytes(model)
        try:
            reply = [*map(driver.load(scratch if isinstance(model, bytes) else model, outputs), feeds)]
        except BaseException as error:  # tract reports a panic as a BaseException
            reply = str(error)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
