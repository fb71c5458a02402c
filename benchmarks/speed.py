"""How much faster and smaller does a model get in onnxruntime on a CPU, and at what error?

    python benchmarks/speed.py [--tools a,b] [--chat FOLDER] [NAME ...]

The inputs are English prose from Python's documentation, 64 tokens each, and crops of scikit-image's
photographs. A tool gets 8 sets, and is judged on 8 others. `error` is the mean relative L2 distance of the
first output, or for a language model the mean KL divergence of a token. `speed` is the original's time over
the result's, as the median of runs in turn on one thread.

With --chat, the model is a folder from `optimum-cli export onnx --task text-generation-with-past`. Its error
is the worst of three steps of a left-padded batch, and its speeds are those of one token after 16 and after
1,023.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from corpus import DEFAULT_DIR
from race import count_nodes, measure, session

#: For each: its tokenizer or None for images, its metric, and its budget.
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "l2", 0.05),
    "flan-t5-dynamo": ("google/flan-t5-small", "l2", 0.05),
    "distilgpt2-script": ("distilbert/distilgpt2", "kl", 0.02),
    "smollm2-script": ("HuggingFaceTB/SmolLM2-135M-Instruct", "kl", 0.02),
    "vit-script": (None, "l2", 0.05),
    "resnet50-dynamo": (None, "l2", 0.15),
}
TOOLS = ("target", "int8", "int4", "ort-dynamic", "ort-static", "ort-nbits8")
#: A chat model's budget for 8 and for 4 bits.
CHAT_BUDGETS = {"int8": 0.02, "int4": 0.1}
PEER = """
import sys, numpy as np, onnx, onnxruntime as ort
from onnxruntime import quantization as q
how, source, out, *sets = sys.argv[1:]
options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
options.optimized_model_filepath = out
ort.InferenceSession(source, options)  # the folding that the quantizers ask for
if how == "ort-dynamic":
    q.quantize_dynamic(out, out, per_channel=True, extra_options={"DefaultTensorType": 1})
elif how == "ort-static":
    class Reader(q.CalibrationDataReader):
        feeds = (dict(np.load(path)) for path in sets)
        def get_next(self): return next(self.feeds, None)
    has_axis = any(o.version >= 13 for o in onnx.load(out).opset_import if not o.domain)
    q.quantize_static(out, out, Reader(), per_channel=has_axis, activation_type=q.QuantType.QUInt8)
else:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer as Tool
    tool = Tool(onnx.load(out), bits=8, block_size=32, is_symmetric=True, accuracy_level=4)
    tool.process()
    tool.model.save_model_to_file(out)
"""


def fast_session(path):
    return session(path, ort.GraphOptimizationLevel.ORT_ENABLE_ALL, threads=1)


def prose(tokenizer, count, length=64):
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(tokenizer)
    paragraphs = (" ".join(p.split()) for _, text in sorted(topics.items()) for p in text.split("\n\n"))
    long = [*dict.fromkeys(p for p in paragraphs if len(p.split()) > length and re.match("[A-Z][a-z]", p))]
    texts = long[:: len(long) // count][:count]
    return [np.array([encode(text, truncation=True, max_length=length)["input_ids"]]) for text in texts]


def photographs(count):
    from skimage import data, transform

    pictures, rng = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket()), np.random.default_rng(0)
    for k in range(count):
        picture, side = pictures[k // 2 % len(pictures)], rng.integers(160, 300)
        y, x = (rng.integers(0, size - side) for size in picture.shape[:2])
        crop = transform.resize(picture[y : y + side, x : x + side], (224, 224))
        yield ((crop - 0.45) / 0.226).transpose(2, 0, 1)[None].astype(np.float32, order="C")


def text_feed(runner, ids, mask=None, cache=None):
    mask = np.ones_like(ids) if mask is None else mask
    past = [v for v in runner.get_inputs() if v.name.startswith("past")]
    cache = cache or [np.zeros((len(ids), v.shape[1], 0, v.shape[3]), np.float32) for v in past]
    known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    known["position_ids"] = np.maximum(mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
    known |= {v.name: x for v, x in zip(past, cache, strict=True)}
    return {v.name: known[v.name] for v in runner.get_inputs()}


def error_of(want, got, metric):
    want, got = want.astype(np.float64), got.astype(np.float64)
    if metric == "l2":
        return float(np.linalg.norm(got - want) / np.linalg.norm(want))
    p, q = (x - np.logaddexp.reduce(x, axis=-1, keepdims=True) for x in (want, got))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def speed_of(original, result, feeds):
    def seconds(runner, feed):
        start = time.thread_time()
        runner.run(None, feed)
        return time.thread_time() - start

    return statistics.median([seconds(original, f) / seconds(result, f) for f in feeds[:2] + feeds][2:])


def made_by(tool, model, feeds, metric, budget):
    """The tool's figures, and a session of its result."""
    with tempfile.TemporaryDirectory() as sets, tempfile.TemporaryDirectory() as folder:
        out, paths = Path(folder, "out.onnx"), [f"{sets}/{k}.npz" for k in range(len(feeds))]
        for path, feed in zip(paths, feeds, strict=True):
            np.savez(path, **feed)
        command = ["graphopt", "rewrite", str(model), "-o", str(out), "--target", "onnxruntime"]
        if tool.startswith("ort-"):
            command = [sys.executable, "-c", PEER, tool, str(model), str(out), *paths]
        elif tool != "target":
            command += ["--quantize", tool, "--max-error", str(budget), "--metric", metric]
            command += [word for path in paths for word in ("--inputs", path)]
        seconds, peak = measure(command)
        size = sum(path.stat().st_size for path in Path(folder).iterdir()) / model.stat().st_size
        row = {"seconds": seconds, "peak_mib": peak, "nodes": count_nodes(out), "size": size}
        return row, fast_session(out)


def judge(name, tools):
    model, (tokenizer, metric, budget) = DEFAULT_DIR / f"{name}.onnx", MODELS[name]
    original = fast_session(model)
    if tokenizer:
        feeds = [text_feed(original, ids) for ids in prose(tokenizer, 16)]
    else:
        feeds = [{original.get_inputs()[0].name: pixels} for pixels in photographs(16)]
    for tool in tools:
        row, result = made_by(tool, model, feeds[::2], metric, budget)
        outputs = ([runner.run(None, feed)[0] for runner in (original, result)] for feed in feeds[1::2])
        row["error"] = statistics.mean(error_of(*pair, metric) for pair in outputs)
        row["speed"] = speed_of(original, result, feeds[1::2] * 2)
        yield tool, row


def conversation(runner, ids):
    """The logits of the real tokens at each step. Each model reads its own cache."""
    mask, cache = np.ones_like(ids), None
    mask[0, :7] = 0
    for start, end in ((0, 40), (40, 63), (63, 64)):
        logits, *cache = runner.run(None, text_feed(runner, ids[:, start:end], mask[:, :end], cache))
        yield logits[mask[:, start:end] == 1]


def judge_chat(folder, tools):
    original, texts = fast_session(folder / "model.onnx"), prose(folder, 12)
    ids, feeds = np.concatenate(texts[1:8:2]), [text_feed(original, text) for text in texts[::2]]
    wanted = [*conversation(original, ids)]
    past = [v for v in original.get_inputs() if v.name.startswith("past")]
    for tool in tools:
        row, result = made_by(tool, folder / "model.onnx", feeds, "kl", CHAT_BUDGETS.get(tool))
        row["error"] = max(
            error_of(*pair, "kl") for pair in zip(wanted, conversation(result, ids), strict=True)
        )
        for length in (16, 1023):
            rng = np.random.default_rng(0)
            cache = [rng.standard_normal((1, v.shape[1], length, v.shape[3]), np.float32) for v in past]
            feed = text_feed(original, ids[:1, :1], np.ones((1, length + 1), np.int64), cache)
            row[f"speed after {length}"] = speed_of(original, result, [feed] * 24)
        yield tool, row


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", default=MODELS)
    parser.add_argument("--tools", default="target,int8", help=f"some of {','.join(TOOLS)}")
    parser.add_argument("--chat", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    tools = options.tools.split(",")
    for name in [options.chat.name] if options.chat else options.names:
        for tool, row in judge_chat(options.chat, tools) if options.chat else judge(name, tools):
            figures = (f"{label} {figure:.4g}" for label, figure in row.items())
            print(name, tool, *figures, sep=", ", flush=True)


if __name__ == "__main__":
    main()
