"""The changes to a model's interface that options ask for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from graphopt.errors import UsageError
from graphopt.formats.onnx.write import inferred_port
from graphopt.graph import dims
from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.inference import declared_shape, infer
from graphopt.graph.ir import Model, Node, Port, Value
from graphopt.graph.shapes.types import infer_vendor_types
from graphopt.graph.signatures import signature
from graphopt.graph.vendors import ML, vendor_signature
from graphopt.rewrites.editor import Constraints, Editor, Log
from graphopt.rewrites.language.vocabulary import suggestion

#: In `--shape`, this leaves a dimension as the model declares it.
FREE = -1
_SAME_SHAPE = {"Binarizer", "CategoryMapper", "Imputer", "LabelEncoder", "Normalizer", "Scaler"}


def apply_to_original(model: Model, outputs: Sequence[str], io_dtype: str | None) -> None:
    """These options change what the result is compared with, too."""
    if outputs:
        cut_to_outputs(model, outputs)
    if io_dtype:
        set_io_type(model, DType[io_dtype.upper()])


def pin_dimensions(model: Model, shapes: Mapping[str, Sequence[int]], sizes: Mapping[str, int]) -> list[str]:
    """Fix input shapes and named dimensions, and return notes. A name is fixed wherever it stands."""
    graph, notes = model.graph, []
    ports = {port.name: port for port in graph.input_ports}
    names = {d for port in ports.values() for d in port.shape or () if isinstance(d, str)}
    if unknown := sorted(sizes.keys() - names):
        raise UsageError(
            f"no input has a dimension {unknown[0]!r}; there are: {', '.join(sorted(names)) or 'none'}"
        )
    fixed = dict(sizes)
    for name, shape in shapes.items():
        if name not in ports or not ports[name].dtype:
            raise UsageError(f"the model has no tensor input {name!r}; its inputs are {', '.join(ports)}")
        port = ports[name]
        declared = declared_shape(port)
        if declared is not None and len(declared) != len(shape):
            raise UsageError(f"input {name!r} has {len(declared)} dimensions, and --shape gives {len(shape)}")
        for k, (dim, size) in enumerate(zip(declared or (), shape, strict=False)):
            if size == FREE:
                continue
            wanted = dim if isinstance(dim, int) else fixed.setdefault(dim.name, size) if dim.name else size
            if wanted != size:
                raise UsageError(
                    f"dimension {k} of input {name!r} must be {wanted}, and --shape gives {size}"
                )
        before = port.shape or (None,) * len(shape)
        ports[name] = replace(
            port, shape=tuple(a if b == FREE else b for a, b in zip(before, shape, strict=True))
        )

    def pinned(port: Port) -> Port:
        return replace(
            port, shape=port.shape and tuple(fixed.get(d, d) if isinstance(d, str) else d for d in port.shape)
        )

    graph.input_ports = [*map(pinned, ports.values())]
    graph.output_ports = [*map(pinned, graph.output_ports)]
    for port in graph.input_ports:
        for k, (asked, got) in enumerate(zip(shapes.get(port.name, ()), port.shape or (), strict=False)):
            if asked == FREE and isinstance(got, int) and got > 0:
                notes.append(
                    f"Dimension {k} of input {port.name!r} is {got}; -1 does not free a size that is fixed, "
                    "by the model or through a name that is pinned elsewhere."
                )
    return notes


def declare_output_sizes(model: Model) -> None:
    """After dimensions are pinned, write the sizes that inference has found into the outputs."""
    graph = model.graph
    for k, (value, port) in enumerate(zip(graph.outputs, graph.output_ports, strict=True)):
        if value.shape is not None and port.shape is not None and len(value.shape) == len(port.shape):
            shape = tuple(
                a if isinstance(a, int) else b for a, b in zip(value.shape, port.shape, strict=True)
            )
            graph.output_ports[k] = replace(port, shape=shape)


def cut_to_outputs(model: Model, names: Sequence[str]) -> None:
    """Make these values the outputs, and drop the nodes and inputs that they do not need."""
    graph = model.graph
    infer(model, lambda node: _infer_vendor(node, model))
    declared = {
        port.name: (value, port) for value, port in zip(graph.outputs, graph.output_ports, strict=True)
    }
    values = {v.name: v for v in (*graph.inputs, *(v for node in graph.nodes for v in node.outputs))}
    outputs = []
    for name in dict.fromkeys(names):
        if name not in declared and not (name and name in values):
            raise UsageError(f"the model has no value {name!r}{suggestion(name, values)}")
        value, port = declared.get(name) or (values[name], inferred_port(values[name]))
        if name not in declared and port.shape is None and value.source:
            port = replace(port, shape=value.source.shape and (None,) * len(value.source.shape))
        if name not in declared and not port.dtype and not port.item:
            raise UsageError(f"{name!r} cannot be an output, because its type is unknown")
        outputs.append((value, port))
    graph.set_outputs(outputs)
    # What was cut off goes, even if it is an unknown operator.
    editor = Editor(model, Constraints(pure=lambda node: True), Log())
    editor.release([value for node in graph.nodes for value in node.outputs[:1]])
    used = [pair for pair in zip(graph.inputs, graph.input_ports, strict=True) if pair[0].uses]
    graph.inputs, graph.input_ports = [value for value, _ in used], [port for _, port in used]


def _infer_vendor(node: Node, model: Model) -> None:
    """An output must be declared with its type and rank, and few files store those of inner values."""
    if (schema := vendor_signature(node, model)) is None:
        return
    infer_vendor_types(node, schema)
    if node.domain != ML or not node.outputs or (x := node.input(0)) is None:
        return
    rows = x.shape[0] if x.shape and len(x.shape) == 2 else dims.fresh()
    if node.op in _SAME_SHAPE:
        node.output.shape = x.shape
    elif node.op.endswith("Classifier"):
        for value, shape in zip(node.outputs, ((rows,), (rows, dims.fresh())), strict=False):
            value.shape = shape
    elif node.op.endswith(("Regressor", "TreeEnsemble", "FeatureVectorizer")):
        node.output.shape = rows, dims.fresh()
    elif node.op == "OneHotEncoder" and x.shape is not None:
        node.output.shape = (*x.shape, dims.fresh())


def set_io_type(model: Model, dtype: DType) -> None:
    """Put casts at the border. An input with a default is a weight, and keeps its type."""
    graph, cast = model.graph, signature("Cast", model.opsets.setdefault("", 13))
    if cast is None or dtype not in cast.types["T1"] or model.opset < 6:
        raise UsageError(f"opset {model.opset} has no cast to {dtype}; move the model with --opset 13 first")
    for k, (old, port) in enumerate(zip(graph.inputs, graph.input_ports, strict=True)):
        if port.dtype in FLOATS - {dtype} and port.default is None:
            new = graph.inputs[k] = Value(port.name)
            new.dtype, graph.input_ports[k] = dtype, replace(port, dtype=dtype)
            inner = _cast(model, new, port.dtype, f"{port.name}_{port.dtype}")
            old.replace_with(inner)
    outputs = []
    for value, port in zip(graph.outputs, graph.output_ports, strict=True):
        if port.dtype in FLOATS - {dtype}:
            if value.producer and value.name == port.name:
                value.name = f"{port.name}_{port.dtype}"
            given = next((v for v in graph.inputs if v.name == port.name), None)
            value, port = given or _cast(model, value, dtype, port.name), replace(port, dtype=dtype)
        outputs.append((value, port))
    graph.set_outputs(outputs)
    graph.sort()


def _cast(model: Model, value: Value, dtype: DType, name: str) -> Value:
    node = model.graph.add("Cast", [value], {"to": int(dtype)})
    node.name, node.output.name, node.output.dtype = f"{name}/Cast", name, dtype
    return node.output


def keep(model: Model, names: Iterable[str]) -> None:
    """Leave these nodes as they are, and these values in the model under their names."""
    nodes = {node.name: node for node in model.graph.walk()}
    values: dict[str, Value] = {v.name: v for v in (*model.constants(), *model.graph.inputs)}
    values |= {v.name: v for node in nodes.values() for v in node.outputs if v.name}
    for name in names:
        if name not in nodes and name not in values:
            raise UsageError(f"the model has no node or value {name!r}{suggestion(name, [*nodes, *values])}")
        kept = [values[name]] if name in values else []
        if node := nodes.get(name):
            node.pinned = True
            kept += [v for k, v in enumerate(node.outputs) if k not in node.omitted]
            kept += [v for v in node.inputs if v is not None and v.const is not None]
        for value in kept:
            if not value.pinned:
                (value.producer.graph if value.producer else model.graph).pin(value)
