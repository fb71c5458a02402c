"""A rewrite from one ModelProto to another."""

import warnings

from graphopt.errors import CannotVerifyError, MismatchError, UsageError
from graphopt.formats.format import Stored
from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.read import from_proto
from graphopt.formats.onnx.save import MAX_EMBEDDED
from graphopt.formats.onnx.write import to_proto
from graphopt.graph.ir import Model
from graphopt.job import Original, Progress, start
from graphopt.options import Options
from graphopt.pipeline import produce
from graphopt.rewrites.interface import apply_to_original


def optimize_proto(proto: pb.ModelProto, options: Options, progress: Progress) -> pb.ModelProto:
    if not isinstance(proto, pb.ModelProto):
        raise TypeError(
            f"optimize takes an onnx.ModelProto, not {type(proto).__name__}; rewrite takes a path"
        )
    if options.dry_run or options.external_data is not None:
        raise UsageError("optimize writes no file, so dry_run and external_data do not apply")
    with start(options, progress) as job:
        model = from_proto(proto, outputs=options.outputs)
        apply_to_original(model, options.outputs, options.io_dtype)
        # protobuf cannot serialize a larger model, so no session has ever run it.
        content = proto.SerializeToString() if options.verify and _fits(model) else b""
        original = Original(model, Stored(content, is_cut=bool(options.outputs or options.io_dtype)), model)
        job, result, log = produce(job, original)
        written = to_proto(result)
        if not (options.verify or job.settled):
            return written
        report = job.with_target(job.blame(original, log, job.check(original, result))[1])
    if report.status == "mismatch":
        raise MismatchError(report.reason)
    if report.status == "unverified":
        if options.require_verify:
            raise CannotVerifyError(report.reason)
        warnings.warn(f"graphopt could not check the result. {report.reason}", stacklevel=3)
    return written


def _fits(model: Model) -> bool:
    return sum(value.const.nbytes for value in model.constants() if value.const) < 0.9 * MAX_EMBEDDED
