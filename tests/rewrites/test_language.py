import pytest

from graphopt import RuleError
from graphopt.rewrites.language.parse import parse_rules, read_rules

CLEAN = """\
# Twice is never.
double-neg [rounding]: Neg(Neg(x)) => x
    if is_float(x)
    given x: f32[2, 3]

pattern square(x) = Pow(x, 2) | Mul(x, x)
root [unsafe]: Sqrt(square(x))
    => Abs(x)
"""


def outline(rules):
    return [(r.name, r.tags, r.doc, len(r.clauses), r.examples) for r in rules]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("    ", "\t").encode(),
        CLEAN.replace("    ", "\u00a0\u00a0").encode(),
        CLEAN.replace("    ", "").encode(),
        "".join(f"  {line}  \n" for line in CLEAN.splitlines()).encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("=> x", "=> x  # the café's rule").encode(),
    ],
)
def test_file_as_people_save_it(saved, tmp_path):
    (path := tmp_path / "my.rules").write_bytes(saved)
    assert outline(read_rules(path)) == outline(parse_rules(CLEAN))
    assert [rule.name for rule in read_rules(path)] == ["double-neg", "root"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_named(encoding, tmp_path):
    (path := tmp_path / "my.rules").write_text(CLEAN + "# café\n", encoding)
    with pytest.raises(RuleError, match="UTF-8"):
        read_rules(path)


@pytest.mark.parametrize(
    ("text", "place", "message"),
    [
        ("r: Rleu(x) => x", "1:4", "did you mean Relu"),
        ("r: Relu(x) => y", "1:15", "y is not bound"),
        ("\n\nr: Relu(x) => x\n    if is_flaot(x)", "4:8", "did you mean is_float"),
        ("r: Relu(x) => x\n    if lossless(x)", "2:8", "lossless(source, target)"),
        ("r: Relu(x)", "1:4", "needs `=>`"),
        ("r: Relu(x => x", "1:4", "brackets"),
        ("r: Relu(x) =>", "1:14", "missing"),
        ("r [fast]: Relu(x) => x", "1:4", "unknown tag fast"),
        ("r: Transpose(x, prem=p) => x", "1:17", "did you mean perm"),
        ("r: Relu(x, y) => x", "1:4", "does not take 2 inputs"),
        ("r: x => x", "1:4", "starts with an operator"),
        ("r: Mul(x, near(1)) => x", "1:4", "[rounding]"),
        ("r: Relu(x) => x\nr: Abs(x) => x", "2:1", "defined twice"),
        ("r: Relu(x) => x if is_float(x)", "1:15", "a line of its own"),
        ("Relu(x) => x", "1:1", "expected a rule"),
        ("r: Relu(x) \u21d2 x", "1:12", "plain ASCII"),
        ("r: Relu(x) => x\n  given z: f32[2]", "2:9", "z is not bound"),
        ("r: Relu(x) => x\n  given x: f32[99999, 99999]", "2:12", "at most"),
        ("r: Op(x) => x\n  for Op in Relu, Abz", "2:19", "did you mean Abs"),
        ("pattern p(x) = p(x)\nr: p(x) => x", "1:16", "no operator, sub-pattern"),
    ],
)
def test_fault_is_located(text, place, message):
    with pytest.raises(RuleError) as caught:
        parse_rules(text, "my.rules")
    assert str(caught.value).startswith(f"my.rules:{place}: ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "code",
    [
        "__import__('os').getcwd()",
        "x.name",
        "(lambda: x)()",
        "[x for x in x]",
        "f'{x}'",
        "open('f')",
        "9**9**9",
    ],
)
def test_rules_are_not_python(code):
    for text in (f"r: Relu(x) => {code}", f"r: Relu(x) => x\n if {code}", f"r: Relu({code}) => x"):
        with pytest.raises(RuleError):
            parse_rules(text)


@pytest.mark.parametrize(
    "text",
    [
        "r: " + "Neg(" * 100 + "x" + ")" * 100 + " => x",
        "r: " + "Neg(" * 1000 + "x" + ")" * 1000 + " => x",
        "r: Neg(x) => x\n if " + "-" * 5000 + "x",
        "r: Concat(" + "x, " * 5000 + "axis=0) => x",
        "pattern p0(x) = Add(x, x)\n"
        + "".join(f"pattern p{k + 1}(x) = Add(p{k}(x), p{k}(x))\n" for k in range(40))
        + "r: p40(x) => x",
    ],
    ids=["deep", "deeper", "signs", "long", "doubling"],
)
def test_oversized_rule_is_refused(text):
    with pytest.raises(RuleError, match=r"nested|at most|more than|brackets|parenthes"):
        parse_rules(text)
