"""Fuzz the rule-file reader, and the engine on what it accepts: `python tests/fuzz/fuzz_rules.py -max_total_time=60`."""

import sys
import tempfile
from pathlib import Path

ENCODER = Path(__file__).parent.parent.parent / "fixtures" / "encoder.onnx"


def run(data, folder):
    import graphopt
    from graphopt.rewrites.language.parse import read_rules

    (path := Path(folder, "fuzzed.rules")).write_bytes(data)
    try:
        if rules := read_rules(path):
            graphopt.rewrite(ENCODER, verify=False, dry_run=True, rules=path, select=rules[0].topic)
    except graphopt.RuleError as error:
        if error.__cause__:  # it only names the rule in which graphopt itself failed
            raise


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["graphopt.rewrites"]):
        from graphopt.rewrites import catalog

    with tempfile.TemporaryDirectory() as scratch:
        (seeds := Path(scratch, "seeds")).mkdir()
        files = Path(catalog.__file__).with_name("rules").glob("*.rules")
        for k, block in enumerate(block for file in files for block in file.read_bytes().split(b"\n\n")):
            (seeds / str(k)).write_bytes(block)
        atheris.Setup([*sys.argv, "-max_len=1000", str(seeds)], lambda data: run(data, scratch))
        atheris.Fuzz()
