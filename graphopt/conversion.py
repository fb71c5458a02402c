"""Conversions from one format to another."""

from collections.abc import Callable
from dataclasses import replace

from graphopt.errors import CannotVerifyError, ModelError
from graphopt.formats.files import Scratch, open_source
from graphopt.formats.format import load
from graphopt.formats.meaning import Meaning, record, recorded
from graphopt.graph.ir import Model
from graphopt.job import Job
from graphopt.rewrites.catalog import PROMOTE_TYPES
from graphopt.rewrites.editor import Log


def _program_to_onnx(program: Model, name: str, job: Job, log: Log) -> Model:
    """torch's exporter converts, after graphopt has spelled out what the exporter would get wrong."""
    from graphopt.formats.pt2.save import save
    from graphopt.formats.pt2.screen import UntrustedError
    from graphopt.rewrites.aten.exportable import make_exportable
    from graphopt.rewrites.aten.transform import change_meaning, promote_types

    assert job.checker is not None
    prepared, scratch = program.clone(), Scratch()
    if PROMOTE_TYPES in job.request.selection:
        promote_types(prepared, log)
    # A relu is guarded later, in ONNX, which has a better guard than the exporter makes of nan_to_num.
    change_meaning(prepared, Meaning(propagate_nan=job.request.meaning.propagate_nan), log)
    job.progress("Converting with torch")
    make_exportable(prepared)
    save(prepared, before := scratch.path / "prepared.pt2")
    try:
        job.checker.export_to_onnx(load(open_source(before)), after := scratch.path / "exported.onnx")
    except CannotVerifyError as error:
        advice = "; if you trust the file, pass --trust" * isinstance(error, UntrustedError)
        raise ModelError(f"cannot convert {name}: {error}{advice}") from None
    exported = load(replace(open_source(after), owner=scratch))
    record(exported, recorded(program))
    return replace(exported, weight_files=frozenset())  # the exporter's choice of files is not the user's


#: By the names of the two formats. Each also takes the file's name, for messages.
CONVERSIONS: dict[tuple[str, str], Callable[[Model, str, Job, Log], Model]] = {
    ("pt2", "onnx"): _program_to_onnx,
}
