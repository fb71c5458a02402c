"""`graphopt rewrite DIR`."""

import json
import os

import numpy as np
import onnx
import pytest
from models import parse, rand, run

import graphopt

TEXT = "(float[n, 32] x) => (float[n, 32] y) { a = Neg(x) b = Neg(a) c = MatMul(b, w) y = Tanh(c) }"
posix = pytest.mark.skipif(os.name != "posix", reason="needs links")


def listing(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.fixture
def export(tmp_path):
    (folder := tmp_path / "export" / "vae").mkdir(parents=True)
    onnx.save(parse(TEXT, w=rand(32, 32)), folder / "model.onnx")
    onnx.save(parse(TEXT, w=rand(32, 32)), folder.parent / "model.onnx", save_as_external_data=True, location="model.onnx_data")  # fmt: skip
    (folder.parent / "config.json").write_bytes(b'{"a": 1}\r\n')
    return folder.parent


def test_the_new_folder_has_the_same_files(cli, export, tmp_path):
    names = listing(export)
    (export / ".git").mkdir()
    done = cli("rewrite", export, "-o", out := tmp_path / "new" / "out", "--json")
    reports = [*map(json.loads, done.out.splitlines())]
    assert done.code == 0 and listing(out) == names and listing(out.parent)[0] == "out"
    assert (out / "config.json").read_bytes() == b'{"a": 1}\r\n'
    for name, report in zip(("model.onnx", "vae/model.onnx"), reports, strict=True):
        assert (report["status"], report["nodes_after"], report["output"]) == ("verified", 2, str(out / name))
        np.testing.assert_array_equal(run(out / name, x=rand(2, 32)), run(export / name, x=rand(2, 32)))


def test_a_mismatch_in_the_last_model_leaves_nothing(cli, export, tmp_path):
    onnx.save(parse("(float[n] x) => (float[n] y) { y = Sin(x) }"), export / "z.onnx")
    (rules := export / "wrong.rules").write_text("wrong: Sin(x) => Cos(x)")
    done = cli("rewrite", export, "--rules", rules, "--json")
    assert done.code == 1 and os.listdir(tmp_path) == ["export"] and '"output"' not in done.out


def test_a_bad_model_is_named_and_leaves_nothing(cli, export, tmp_path):
    done = cli("rewrite", export, "--dim", "other=1", "--no-verify")
    assert done.code == 2 and "model.onnx: no input has" in done.err and os.listdir(tmp_path) == ["export"]


def test_the_default_name_and_a_dry_run(export, tmp_path):
    assert [r.output for r in graphopt.rewrite_folder(export, verify=False, dry_run=True)] == [None, None]
    assert os.listdir(tmp_path) == ["export"]
    graphopt.rewrite_folder(f"{export}/", verify=False)
    assert listing(tmp_path / "export.opt") == listing(export)


def test_an_empty_folder_within_the_source_will_do(export):
    names = listing(export)
    (export / "out").mkdir()
    graphopt.rewrite_folder(export, export / "out", verify=False)
    assert listing(export / "out") == names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([".", "-o", "."], "is there already"),
        ([".", "-o", "config.json"], "is there already"),
        ([".", "-o", "out.onnx"], "names a folder too"),
        ([".", "model.onnx"], "by itself"),
        ([".", "--html", "page.html"], "take one model"),
    ],
)
def test_what_would_lose_something_is_refused(arguments, message, cli, export, monkeypatch):
    monkeypatch.chdir(export)
    names, done = listing(export), cli("rewrite", *arguments)
    assert done.code == 2 and message in done.err and listing(export) == names


def test_a_new_weight_file_replaces_no_other_file(export, tmp_path):
    (export / "vae" / "model.onnx.data").write_text("mine")
    graphopt.rewrite_folder(export, out := tmp_path / "out", verify=False, external_data=True)
    assert (out / "vae" / "model.onnx.data").read_text() == "mine" and run(
        out / "vae" / "model.onnx", x=rand(1, 32)
    )


@posix
def test_a_snapshot_of_links_becomes_files(export, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    export = export.rename(tmp_path / "blobs")
    for name in ("model.onnx", "model.onnx_data", "config.json"):
        (snapshot / name).symlink_to(export / name)
    graphopt.rewrite_folder(snapshot, out := tmp_path / "out", verify=False)
    assert listing(out) == listing(snapshot) and not any(path.is_symlink() for path in out.iterdir())


@posix
def test_a_link_out_of_the_folder_is_refused(export, tmp_path):
    (tmp_path / "private").write_text("secret")
    (export / "vae" / "model.onnx").rename(tmp_path / "real.onnx")
    (export / "linked.onnx").symlink_to(tmp_path / "real.onnx")
    (export / "README.md").symlink_to(tmp_path / "private")
    with pytest.raises(graphopt.ModelError, match=r"README\.md: it is a link that leads out"):
        graphopt.rewrite_folder(export, verify=False)


@posix
def test_a_private_folder_stays_private(export, tmp_path):
    (export / "vae").chmod(0o700)
    (export / "._model.onnx").write_bytes(b"attributes")
    (out := tmp_path / "out").mkdir(0o700)
    graphopt.rewrite_folder(export, out, verify=False)
    assert {path.stat().st_mode & 0o777 for path in (out, out / "vae")} == {0o700}


@posix
def test_a_link_to_itself_is_named(export):
    (export / "loop").symlink_to("loop")
    with pytest.raises(graphopt.ModelError, match="loop: it is a broken link"):
        graphopt.rewrite_folder(export, verify=False)


def test_a_page_replaces_no_file_of_the_folder(cli, export):
    (page := export / "vae" / "index.html").write_text("mine")
    assert cli("rewrite", export / "vae", "--html", page).code == 2 and page.read_text() == "mine"
