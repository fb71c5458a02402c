"""Each trap must come through a rewrite unharmed, without the check's help."""

import numpy as np
import onnx
import pytest
import traps
from models import session, write

import graphopt


def declared(model):
    constants = {t.name for t in model.graph.initializer} if model.ir_version < 4 else ()
    return [info for info in (*model.graph.input, *model.graph.output) if info.name not in constants]


@pytest.mark.parametrize("name", traps.CASES)
def test_trap(name, tmp_path):
    model, *feeds = traps.build(name)
    source, target = write(tmp_path, model), tmp_path / "elsewhere" / "out.onnx"
    target.parent.mkdir()
    graphopt.rewrite(source, target, verify=False)

    onnx.checker.check_model(target, full_check=True)
    before, after = onnx.load(source), onnx.load(target)
    assert declared(after) == declared(before)
    for field in ("metadata_props", "doc_string", "domain", "model_version", "producer_name"):
        assert getattr(after, field) == getattr(before, field)
    assert after.ByteSize() - before.ByteSize() < 2**20
    old, new = session(source), session(target)
    for feed in feeds:
        for want, got in zip(old.run(None, feed), new.run(None, feed), strict=True):
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6, strict=True)
            else:
                np.testing.assert_array_equal(got, want, strict=True)

    again = graphopt.rewrite(target, tmp_path / "again.onnx", verify=False)
    assert again.rules == {}
