"""Checks a model's activations on the native kernels, with the values that reach them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat

import numpy as np

from graphopt.errors import CannotVerifyError
from graphopt.graph.dtypes import Array
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model
from graphopt.kernels.accuracy import measure
from graphopt.kernels.backend import Backend
from graphopt.kernels.choice import on_backend, require_backend
from graphopt.kernels.report import NO_ACTIVATIONS, KernelReport
from graphopt.parity.activations_search import Site, find_sites, may_be_activation
from graphopt.parity.verdict import Feed
from graphopt.runtimes.executor import executor_for
from graphopt.runtimes.instrument import all_nodes
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.session import RunError

SAMPLE_SIZE = 4096
CAPTURE_BYTES = 256 << 20
"""onnxruntime holds every observed tensor until its run ends."""
_ASSUMED_BATCH, _ASSUMED_SIZE = 2, 32
"""Stand in for a leading and any other unknown dimension, when that total is estimated."""


def observed_values(model: Model, feed: Feed | None = None) -> list[str]:
    """The values to observe in a run that happens anyway, which spares `check_activations` its own.

    Give the run's feed if it may be large. Without it, dynamic dimensions are taken to be small.
    """
    model, sites = _search(model, feed)
    chosen = _within_budget(sites)
    return [*dict.fromkeys(site.input.name for site in chosen)] if _uniquely_named(model, chosen) else []


def sample(values: Array) -> Array:
    """A few thousand of a tensor's elements, the same each time, with its extremes and any NaN or Inf."""
    flat = values.reshape(-1)
    if flat.size <= SAMPLE_SIZE:
        return flat
    # A regular stride would stay in a few channels.
    spread = np.random.default_rng(0).integers(flat.size, size=SAMPLE_SIZE - 3)
    return np.concatenate([flat[spread], [np.fmin.reduce(flat), np.fmax.reduce(flat), flat.max()]])


def check_activations(
    model: Model, feeds: Sequence[Feed], backend: str, runtime: Runtime, captured: Feed | None = None
) -> KernelReport:
    """Compare each activation's kernel with its float64 definition, on a sample of its input.

    `captured` holds the `observed_values` of this model, whole or sampled. Without them the model is run, on
    the first feed. Raises CannotVerifyError if a named backend cannot run the kernels.
    """
    require_backend(backend)
    model, sites = _search(model, None if captured or not feeds else feeds[0])
    chosen = [site for site in sites if captured and site.input.name in captured]
    if not chosen or not _uniquely_named(model, chosen):
        chosen, captured = _within_budget(sites), None
    left_out = _left_out(model, len(sites) - len(chosen))
    if not chosen:
        return KernelReport("none", note="; ".join(left_out) or NO_ACTIVATIONS)
    try:
        on_backend(backend, lambda _: None)
        if captured:
            inputs = [sample(captured[site.input.name]) for site in chosen]
        elif feeds:
            inputs = executor_for(model, runtime).capture(feeds[0], [site.input for site in chosen], sample)
        else:
            return KernelReport("none", note="there are no inputs that the model runs on")
        return on_backend(backend, lambda device: _compare(device, chosen, inputs, left_out))
    except RunError as error:
        return KernelReport("none", note=f"the activations' inputs cannot be captured: {error}")
    except CannotVerifyError as error:
        if backend != "auto":
            raise
        return KernelReport("none", note=str(error))


def _search(model: Model, feed: Feed | None) -> tuple[Model, list[Site]]:
    """The activations of the main graph, in the model or in a copy that is inferred at the feed's shapes."""
    model.graph.sort()
    types = [v.dtype for node in model.graph.nodes if may_be_activation(node) for v in node.outputs]
    if types and (feed or not all(types)):
        model = model.clone()
        shapes = {name: x.shape for name, x in (feed or {}).items() if isinstance(x, np.ndarray)}
        ports = model.graph.input_ports
        ports[:] = [replace(port, shape=shapes.get(port.name, port.shape)) for port in ports]
        infer(model)
    return model, find_sites(model.graph, model.opset)


def _within_budget(sites: list[Site]) -> list[Site]:
    """Return the smallest site of each kernel, and then as many small ones as fit the budget."""

    def size(site: Site) -> int:
        shape = site.input.shape if site.input.shape is not None else (None,) * 4
        assumed = chain([_ASSUMED_BATCH], repeat(_ASSUMED_SIZE))
        return 4 * math.prod(d if isinstance(d, int) else n for d, n in zip(shape, assumed, strict=False))

    order = sorted(range(len(sites)), key=lambda index: size(sites[index]))
    smallest = {sites[index].kernel: index for index in reversed(order)}
    kept = set(smallest.values())
    total = sum(size(sites[index]) for index in kept)
    for index in order:
        if index not in kept and (total := total + size(sites[index])) <= CAPTURE_BYTES:
            kept.add(index)
    return [sites[index] for index in sorted(kept)]


def _uniquely_named(model: Model, sites: Sequence[Site]) -> bool:
    """Whether a name picks out each input. A value that a rewrite made has none until it is written."""
    values = {v for node in model.graph.nodes for v in (*node.inputs, *node.outputs) if v}
    names = Counter(value.name for value in values)
    outputs = {p.name: v for p, v in zip(model.graph.output_ports, model.graph.outputs, strict=True)}
    inputs = (site.input for site in sites)
    return all(v.name and names[v.name] == 1 and outputs.get(v.name, v) is v for v in inputs)


def _left_out(model: Model, too_large: int) -> list[str]:
    nested = any(may_be_activation(node) and node.graph is not model.graph for node in all_nodes(model))
    notes = {
        f"{too_large} more activations were skipped to save memory": too_large,
        "activations in subgraphs and functions are not checked": nested,
    }
    return [note for note, applies in notes.items() if applies]


def _compare(
    backend: Backend, sites: Sequence[Site], inputs: Sequence[Array], left_out: Sequence[str]
) -> KernelReport:
    results = [
        (site, measure(backend, site.kernel, site.parameters, x.astype(site.input.dtype.numpy)))
        for site, x in zip(sites, inputs, strict=True)
        if x.size
    ]
    wrong = [(site, result.fault) for site, result in results if result.fault]
    return KernelReport(
        backend.name,
        checked=len(results),
        worst_ulp=max((result.worst_ulp for _, result in results), default=0.0),
        failures=tuple(f"{site.kernel.symbol} at {site.node}: {fault}" for site, fault in wrong),
        node=wrong[0][0].node.name if wrong else None,
        note="; ".join([backend.description, *left_out]),
    )
