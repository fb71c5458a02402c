"""Is any value that PyTorch computes outside the range of its stand-in?

`python tests/support/program_ranges.py [TURNS]` tries every formula in each float type, in the training IR and
in core ATen; the test suite tries fewer.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from programs import Net, read
from random_ranges import escapes, values_within
from torch.nn import functional as F

from graphopt.graph.dtypes import DType
from graphopt.graph.ranges.analysis import Analysis
from graphopt.rewrites.aten.shadow import shadow

SHAPE = (4, 16)
W = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)) / 2
BOUNDS = [
    (-3, 3),
    (0, 1),
    (0.5, 1),
    (-100, 100),
    (250, 255),
    (-1, -0.1),
    (0, 1e-20),
    (-3e4, 3e4),
    (-1e-3, 1e-3),
]
EXTREME_BOUNDS = [(-1e19, 1e19), (0.999e15, 1e15), (-3e38, 3e38), (1e38, 3e38), (-1e-40, 1e-40), (1, 1)]


def elementwise(x, w):
    y, n = x.flip(1), (x * 3).long()
    return [
        *(getattr(torch, name)(x) for name in """abs acos asin atan atanh asinh acosh ceil cos cosh erf exp exp2
        expm1 floor isfinite isinf isnan log log10 log1p log2 neg reciprocal relu round rsqrt sigmoid sign sin
        sinh sqrt square tan tanh trunc""".split()),  # noqa: SIM905
        *(f(x) for f in (F.celu, F.elu, F.gelu, F.glu, F.hardsigmoid, F.hardswish, F.hardtanh, F.leaky_relu)),
        *(f(x) for f in (F.logsigmoid, F.mish, F.relu6, F.selu, F.silu, F.softplus)),
        *(x**power for power in (2, 3, 0.5, -0.5, -1, -2, 0.45, 0, y)), 2**x,
        F.gelu(x, approximate="tanh"), F.softplus(x, 3, 200), F.prelu(x, w[0]), F.dropout(x, 0.3),
        x + 0.1, x * 1e5, x * 1e-8, x / 3, x / 1e5, 1 - x, 3 / x, x * torch.tensor(1e5), x + torch.tensor(0.1).double(),
        torch.add(x, y, alpha=0.3), torch.sub(x, 0.7, alpha=3), torch.logaddexp(x, y), x * y, x - y,
        *(torch.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc") for a, b in ((x, 0.1), (x, y), (n, 3))),
        x % 0.3, x.fmod(y), n % -3, n / 7, n * 0.5, n + x, n > 0.5, x > 0.1, x != y, (x > 0) + (y > 0), ~(x > 0),
        x.clamp(min=0.1), x.log().clamp(max=1), x.clamp(y, None), x.clamp(2, 1), torch.maximum(x.log(), y),
        x.log().sign(), x.log().nan_to_num(), x.log().nan_to_num(5, 6, -7), x.masked_fill(x < 0.6, -torch.inf),
        torch.where(x > 0.1, (x - 0.1).log(), 0), x.half(), x.bool(), x.to(torch.uint8), x.double().bfloat16(),
    ]  # fmt: skip


def sums(x, w):
    image, masked = x.view(1, 4, 4, 4), x.masked_fill(x < 0.6, -torch.inf)
    last, kernel, heads = (
        image.contiguous(memory_format=torch.channels_last),
        w[:4].view(4, 4, 2, 2),
        x[None, None],
    )
    return [
        *(f(y, -1) for f in (torch.sum, torch.mean, torch.amax, torch.logsumexp) for y in (x, masked, x.log())),
        *(f(y, -1) for f in (torch.softmax, torch.log_softmax, torch.ops.aten._safe_softmax) for y in (x, masked)),
        *(f(x, 0) for f in (torch.var, torch.std, torch.cumsum, torch.argmax, torch.any, torch.all)),
        *torch.var_mean(x, 1), *x.max(1), *x.topk(3), x.min(), x.sum(), x[:, :0].mean(1), (x > 0).sum(1),
        x.norm(dim=1), x.norm(1), F.normalize(x), F.layer_norm(x, (16,), w[0], w[1]), F.layer_norm(x, (4, 16)),
        F.rms_norm(x, (16,), w[0]), F.group_norm(image, 2, w[0, :4], w[1, :4]), F.group_norm(last, 2),
        F.instance_norm(image), F.batch_norm(x, w[0], w[1].abs(), w[2], w[3]), F.batch_norm(x, None, None, training=True),
        x @ w, x @ x.T, x @ w[0], x[0] @ w, F.linear(x, w, w[0]), F.linear(x[0], w), F.linear(heads, w),
        torch.addmm(w[0], x, w), torch.einsum("ij,kj->ik", x, w), torch.outer(x[0], w[0]), x.softmax(-1) @ w,
        F.conv2d(image, kernel, w[0, :4]), F.conv2d(image[0], kernel, padding=1), F.conv2d(image, kernel, padding="same"),
        F.max_pool2d(image, 2, padding=1), F.avg_pool2d(image, 3, 2, 1), F.adaptive_avg_pool2d(image, 1),
        F.adaptive_avg_pool2d(image, 3), F.interpolate(image, scale_factor=2), F.interpolate(image, (5, 7), mode="bilinear"),
        F.scaled_dot_product_attention(heads, heads, heads), F.scaled_dot_product_attention(x, x, x, x[:, :4] > 0.6),
    ]  # fmt: skip


def movement(x, w):
    y = x + w[:4]
    return [
        y.T, y.view(2, 2, 16).permute(2, 0, 1), y.flatten(), y[1], y[:, -2], y[:, 3:9:2], y[None].expand(2, 4, 16),
        y[0] * y[1], y.roll(1, 0) * y, y[:, [1, 3]] - y[:, [3, 1]], *y.split([3, 13], 1), *y.chunk(3), *y.unbind(),
        torch.cat([y, w, x.new_zeros(0)]), torch.stack([x, y], -1), y.tril(), y.triu(1), y.repeat(2, 1),
        F.pad(y, (1, 2), value=7), F.embedding((x > 0).long(), w), y.gather(1, x.argmax(1, True)),
        y.scatter(1, x.argmax(1, True), 900.0), torch.arange(3, 9), torch.full_like(x, 0.1), torch.eye(3),
        torch.rand_like(x) - torch.rand_like(x),
    ]  # fmt: skip


def writes(x, w):
    y, z, count = x + 0, x.abs(), (x > 0).int()
    row, alias, before = y[0], y.view(-1), y * 2
    row.add_(500)
    y[:, 1] = -700
    between = alias * 1
    y.T.mul_(w[:, :4].double())
    z[z > 2] = 900
    z[:, :4].t_().zero_()
    count += 3
    with torch.no_grad():
        inner = z.exp()
        y.sub_(800)
    return [row * 1, alias * 1, before, between, y * 2, z * 1, count * 1, inner]


FORMULAS = [elementwise, sums, movement, writes]


def exported(formula, dtype, is_core=False):
    net = Net(lambda net, x: formula(x, net.w), w=W.to(dtype))
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(net, (torch.rand(SHAPE).to(dtype),))
        return program.run_decompositions() if is_core else program


def computed(program, x):
    """Each value by its name, as it was when its call returned."""
    found = {}

    class Recorder(torch.fx.Interpreter):
        def run_node(self, node):
            result = super().run_node(node)
            if isinstance(result, torch.Tensor):
                found[node.name] = result.detach().double().numpy().copy()
            return result

    stored = program.state_dict | program.constants
    operands = [
        stored[spec.target].clone() if spec.target else x for spec in program.graph_signature.input_specs
    ]
    with warnings.catch_warnings(action="ignore"):
        Recorder(program.graph_module).run(*operands)
    return found


def faults(program, path, dtype, all_bounds, turns):
    """A sentence for each value that left its range, and the operators of which nothing was known."""
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(program, path)
    model = read(path)
    stand_in, twins = shadow(model)
    values = [value for node in model.graph.nodes for value in node.outputs]
    found, rng, largest = {}, np.random.default_rng(0), torch.finfo(dtype).max
    for bounds in all_bounds:
        bounds = np.clip(bounds, -largest, largest)
        analysis = Analysis(stand_in, {stand_in.graph.input_ports[0].name: tuple(bounds)})
        for _ in range(turns):
            arrays = computed(
                program, torch.tensor(values_within(bounds, DType.FLOAT64, SHAPE, rng)).to(dtype)
            )
            for value in values:
                if escape := escapes(analysis.of(twins[value]), arrays.get(value.name)):
                    found.setdefault(value, f"{value.producer.op} {value} on {bounds} gives {escape}")
    unknown = {v.producer.op for v in values if v.uses and (node := twins[v].producer) and node.domain}
    return [*found.values()], unknown


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for is_core in (False, True):
            for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
                for formula in FORMULAS:
                    program, turns = (
                        exported(formula, dtype, is_core),
                        int(sys.argv[1]) if sys.argv[1:] else 30,
                    )
                    wrong, unknown = faults(
                        program, Path(folder, "a.pt2"), dtype, BOUNDS + EXTREME_BOUNDS, turns
                    )
                    print(
                        formula.__name__,
                        dtype,
                        "unknown:",
                        *sorted(unknown),
                        *(f"\n  {s}" for s in wrong),
                        flush=True,
                    )
