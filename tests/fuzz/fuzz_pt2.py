"""Fuzz the .pt2 reader and rewrite: `python tests/fuzz/fuzz_pt2.py -max_total_time=60`.

An input is a list of edits to one of a few real archives: to its JSON, its sample inputs or its bytes.
"""

import copy
import io
import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ODD = [
    None,
    True,
    0,
    1,
    -1,
    2,
    7,
    12,
    2**31,
    2**63,
    -(2**70),
    0.5,
    "NaN",
    "",
    "é\x1b",
    [],
    {},
    [[]],
    [0],
    [-1],
]
ARGUMENTS = [{"as_float": "NaN"}, {"as_bool": True}, {"as_string": ""}, {"as_tensors": []}, {"as_int": 2**70}]
ARGUMENTS += [
    {"as_none": True},
    {"as_int": 0},
    {"as_ints": []},
    {"as_ints": [9, -9]},
    {"as_future": {"name": 1}},
]
OPERATORS = [
    f"torch.ops.{name}"
    for name in """aten.relu_.default aten.add_.Tensor aten.view.default aten.permute.default aten.eq.Tensor
    aten.mul.Tensor aten.amax.default aten.softplus.default aten.embedding.default aten.masked_fill_.Scalar
    aten._assert_tensor_metadata.default aten.nan_to_num.default higher_order.while_loop
    mine.op.default""".split()  # noqa: SIM905
]


def write_seeds(folder):
    sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
    import torch
    from programs import Net, export
    from torch import nn
    from torch.export.experimental import _export_forward_backward

    def vision(net, x):
        y = net.norm(net.conv(x)).relu_()
        y = y.flatten(1).view(x.shape[0], -1, 2).transpose(1, 2).contiguous()[:, :1] * 1
        return (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 0.1)).softmax(-1)

    def mixed(net, x, ids):
        net.count.add_(ids.sum())
        with torch.no_grad():
            y = torch.cat([x.half() * ids[0], net.table(ids)]).clamp(0, 1) + torch.arange(2)
        return torch.cond(y.sum() > 0, torch.relu, torch.clone, (y,)), torch.where(x > 0, x, 1), ids.nonzero()

    batch = {0: torch.export.Dim.DYNAMIC}
    net = Net(vision, conv=nn.Conv2d(1, 2, 2), norm=nn.BatchNorm2d(2)).eval()
    export(folder / "vision.pt2", net, torch.ones(2, 1, 3, 3), dynamic=[batch])
    net = Net(mixed, table=nn.Embedding(3, 2), count=torch.zeros(2, 2).t())
    export(folder / "mixed.pt2", net, torch.ones(2, 2), torch.tensor([0, 1]))
    net = Net(lambda n, x: ((n.w * x).amax(),), w=nn.Parameter(torch.ones(2)))
    export(folder / "joint.pt2", net, torch.ones(2), then=_export_forward_backward)


def places(tree):
    """Every (container, key) in a JSON document."""
    for key in [*tree] if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def mutate(seed, data):
    """The archive after the edits that `data` spells, five bytes each."""
    with zipfile.ZipFile(io.BytesIO(seed)) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    documents = {name: json.loads(text) for name, text in entries.items() if name.endswith(".json")}
    spots = [spot for document in documents.values() for spot in places(document)]
    if data[0] & 16:  # most places describe tensors, and the calls have more to break
        spots = [(tree, key) for tree, key in spots if key in ("target", "arg", "outputs", "inputs", "sizes")]
    samples, patches = next(name for name in entries if "sample_inputs" in name), []
    for start in range(0, min(len(data), 40) - 4, 5):
        kind, where, what = data[start] % 8, *(int.from_bytes(data[start + k :][:2]) for k in (1, 3))
        tree, key = spots[where % len(spots)]
        alike = [
            t[k] for t, k in spots if k == key or (isinstance(k, int) and isinstance(key, int) and t is tree)
        ]
        if kind == 0:
            patches.append((where, what))
        elif kind == 1:
            entries[samples] = patched(entries[samples], [(where, what)])
        elif kind == 2:
            tree[key] = copy.deepcopy(ODD[what % len(ODD)])
        elif kind == 3:
            options = OPERATORS if key == "target" else ARGUMENTS if key == "arg" else [None, []]
            tree[key] = copy.deepcopy(options[what % len(options)])
        else:  # a value from the same kind of place keeps the schema, and so gets further
            tree[key] = copy.deepcopy(alike[what % len(alike)])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", data[0] & 8) as archive:
        for name, content in (entries | {name: json.dumps(d) for name, d in documents.items()}).items():
            archive.writestr(zipfile.ZipInfo(name), content, data[0] & 8)
    # The index is at the end of a zip.
    return patched(buffer.getvalue(), [(-1 - where % 2000, what) for where, what in patches])


def patched(content, patches):
    content = bytearray(content)
    for where, what in patches:
        content[where % len(content)] = what % 256
    return bytes(content)


def run(seeds, folder, data):
    import graphopt
    from graphopt.formats.files import open_source
    from graphopt.formats.pt2.load import load
    from graphopt.formats.pt2.screen import write_screened
    from graphopt.parity.activations import observed_values
    from graphopt.parity.pt2.inputs import AS_EXPORTED, ProgramInputs, sample_feed
    from graphopt.parity.pt2.interface import interface_difference
    from graphopt.parity.pt2.sketch import sketch

    if len(data) < 6:
        return
    path, output = folder / "in.pt2", folder / "out.pt2"
    path.write_bytes(mutate(seeds[data[0] % len(seeds)], data[1:]))
    try:
        graphopt.rewrite(path, output, verify=False, sanitize_relu=True, propagate_nan=True)
        model = load(open_source(path))
    except graphopt.GraphoptError:
        return
    written = load(open_source(output))  # what graphopt writes, it must be able to read
    try:
        interface_difference(model, written)
        sample_feed(model)
        observed_values(outline := sketch(model))
        write_screened(model.source, output)
        ProgramInputs(model, outline, 0).feed(AS_EXPORTED, 0)
    except graphopt.GraphoptError:
        return


def main():
    import atheris

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, __file__, "--seeds", name], check=True)  # torch stays out of this one
        seeds = [path.read_bytes() for path in sorted(folder.glob("*.pt2"))]
        with atheris.instrument_imports(include=["graphopt.formats.pt2", "graphopt.rewrites.aten"]):
            run(seeds, folder, bytes([0, 4, 0, 0, 0, 0]))
        atheris.Setup(
            [sys.argv[0], "-max_len=41", "-len_control=0", *sys.argv[1:]], lambda d: run(seeds, folder, d)
        )
        atheris.Fuzz()


if __name__ == "__main__":
    write_seeds(Path(sys.argv[2])) if sys.argv[1:2] == ["--seeds"] else main()
