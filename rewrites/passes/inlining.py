"""Inline a model's local functions."""

from graphopt.formats.onnx.functions import MAX_INLINED_NODES, inline_functions, is_too_large_to_inline
from graphopt.rewrites.editor import Editor
from graphopt.rewrites.passes import ModelPass
from graphopt.rewrites.phases import Phase


def _inline(editor: Editor) -> None:
    if is_too_large_to_inline(editor.model):
        editor.log.notes.append(
            f"Functions were not inlined: they expand to over {MAX_INLINED_NODES:,} nodes."
        )
    for call in inline_functions(editor.model):
        editor.log.add(INLINE_FUNCTIONS.name, [call])


INLINE_FUNCTIONS = ModelPass(
    "inline-functions",
    "control",
    "Put each local function's body in the place of its calls, unless the file would grow by over 1 MiB.",
    _inline,
    phase=Phase.INLINE,
)
