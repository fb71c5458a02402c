"""Which of the corpus' models does `graphopt verify` prove finite, and at what cost?

python benchmarks/finite.py [--dir DIR] [NAME ...]
"""

import argparse
import json
import subprocess
from pathlib import Path

from corpus import DEFAULT_DIR
from race import measure

PIXELS, FEATURES = ["--range", "pixel_values=-3,3"], ["--range", "input_features=-2,2"]
#: Tokens and masks get their ranges from their roles.
MODELS = {
    "minilm": [],
    "distilgpt2-script": [],
    "flan-t5-dynamo": [],
    "smollm2-script": [],
    "vit-script": PIXELS,
    "resnet50-dynamo": PIXELS,
    "whisper-dynamo": FEATURES,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", default=[*MODELS])
    parser.add_argument("--dir", type=Path, default=DEFAULT_DIR)
    options = parser.parse_args()
    for name in options.names:
        command = ["graphopt", "verify", str(options.dir / f"{name}.onnx"), *MODELS[name], "--quiet"]
        seconds, memory = measure(command)
        report = json.loads(subprocess.run([*command, "--json"], capture_output=True, check=False).stdout)
        doubt = next(iter(report.get("in_doubt", ())), "")
        print(f"{name:20}{report['finite']:9}{seconds:6.1f} s {memory:6.0f} MiB  {doubt}", flush=True)


if __name__ == "__main__":
    main()
