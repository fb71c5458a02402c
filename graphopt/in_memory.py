"""A rewrite from one ModelProto to another."""

import warnings
from dataclasses import replace

from graphopt.errors import CannotVerifyError, MismatchError, UsageError
from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.read import from_proto
from graphopt.formats.onnx.save import MAX_EMBEDDED
from graphopt.formats.onnx.stored import Stored
from graphopt.formats.onnx.write import to_proto
from graphopt.graph.ir import Model
from graphopt.options import Options
from graphopt.pipeline import Progress, start
from graphopt.rewrites.interface import cut_to_outputs


def optimize_proto(proto: pb.ModelProto, options: Options, progress: Progress) -> pb.ModelProto:
    if not isinstance(proto, pb.ModelProto):
        raise TypeError(
            f"optimize takes an onnx.ModelProto, not {type(proto).__name__}; rewrite takes a path"
        )
    if options.dry_run or options.external_data is not None:
        raise UsageError("optimize writes no file, so dry_run and external_data do not apply")
    with start(options, progress) as job:
        original = from_proto(proto, outputs=options.outputs)
        if options.outputs:
            cut_to_outputs(original, options.outputs)
        result = job.transform(original)
        written = to_proto(result.model)
        if not options.verify:
            return written
        # protobuf cannot serialize a larger model, so no session has ever run it.
        content = proto.SerializeToString() if _fits(original) else b""
        job = replace(job, stored=Stored(content, is_cut=bool(options.outputs)))
        _, report = job.blame(original, result.log, job.check(original, result.model))
    if report.status == "mismatch":
        raise MismatchError(report.reason)
    if report.status == "unverified":
        if options.require_verify:
            raise CannotVerifyError(report.reason)
        warnings.warn(f"graphopt could not check the result. {report.reason}", stacklevel=3)
    return written


def _fits(model: Model) -> bool:
    return sum(value.const.nbytes for value in model.constants() if value.const) < 0.9 * MAX_EMBEDDED
