"""Whether a model's results fit the float16 outputs that `--io-dtype` gave it."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from graphopt.errors import CannotVerifyError
from graphopt.formats.meaning import Meaning
from graphopt.graph.dtypes import LARGEST, Array, DType
from graphopt.graph.ir import Model
from graphopt.parity.formats import checks_for
from graphopt.parity.verdict import Settings, Verdict
from graphopt.runtimes.runtime import Runtime

#: Larger numbers than this are a mask's, which may become infinite.
_MASKED = 1e30


def lost_at_border(original: Model, verdict: Verdict, settings: Settings, runtime: Runtime) -> Verdict | None:
    """The original has the same casts as the result, so comparing the two cannot show an overflow in them."""
    part, graph = original.clone(), original.graph
    casts = {
        port.name: x
        for value, port in zip(part.graph.outputs, graph.output_ports, strict=True)
        if port.dtype is DType.FLOAT16
        and (node := value.producer)
        and node.op == "Cast"
        and (x := node.input(0))
    }
    part.graph.set_outputs(
        [
            (x, replace(port, dtype=DType.UNKNOWN, source=None))
            for port in graph.output_ports
            if (x := casts.get(port.name))
        ]
    )
    executor = checks_for(part).executor(part, Meaning(), runtime)
    with suppress(CannotVerifyError):
        for feed in verdict.feeds if casts else ():
            for name, result in executor.run(feed).items():
                if (largest := _largest(result)) > LARGEST[DType.FLOAT16]:
                    inputs = "the given inputs" if settings.inputs else "ordinary inputs"
                    reason = (
                        f"The output {name!r} reaches {largest:.3g} on {inputs}, which float16 cannot hold."
                    )
                    return Verdict("mismatch", f"{reason} Leave out --io-dtype, or give --inputs or --range.")
    return None


def _largest(result: Array) -> float:
    sizes = abs(np.asarray(result, np.float64))
    return float(sizes[sizes < _MASKED].max(initial=0))
