"""Tell from a file's first bytes what it is, when it is no model."""

import re

_EXPORT = "; export it to ONNX first"
_FOREIGN = (
    (rb"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)", "an HTML or XML page; download it again"),
    (
        rb"(?i)entry not found|not found|40[134]\b|access to model",
        "a server's error message; download it again",
    ),
    (rb"GGUF", "a GGUF file" + _EXPORT),
    (rb"\x89HDF", "an HDF5 (Keras) file" + _EXPORT),
    (rb"(?s)....TFL3", "a TensorFlow Lite model" + _EXPORT),
    (rb"(?s)....ORTM", "an onnxruntime .ort file; use the .onnx that it was made from"),
    (rb"(?s)....ET\d\d", "an ExecuTorch program; use the .pt2 that it was made from"),
    (rb'(?s)....\0\0\0\0\{\s*"', "a safetensors file, which holds weights but no graph" + _EXPORT),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as an old PyTorch checkpoint" + _EXPORT),
    (
        rb"(?s)\x08\x01\x12.{1,5}\x0a.{1,80}(\x22\x05serve|\x0a.[A-Z][a-z])",
        "a TensorFlow SavedModel" + _EXPORT,
    ),
    (rb"(?s)\x0a.{1,2}\x0a.{1,100}\x12(\x0bPlaceholder|\x05Const)", "a TensorFlow graph" + _EXPORT),
    (rb"\x93NUMPY", "a numpy array"),
    (rb"\x1f\x8b|\xfd7zXZ|BZh|\x28\xb5\x2f\xfd", "a compressed file; unpack it first"),
    (rb"(?s).{257}ustar", "a tar archive; unpack it first"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8", "an image"),
    (rb"%PDF", "a PDF document"),
)
_TEXT_FORMS = (
    (r"\s*\{", "json"),
    (r"\s*(#.*\n\s*)*<", "onnxtxt"),
    (r"\s*(#.*\n\s*)*(ir_version|producer_name|opset_import|graph)\s*[:{]", "textproto"),
)


def text_form(head: bytes) -> str | None:
    """Which of ONNX's text forms a file that starts so is in."""
    text = head.decode("utf-8-sig", "replace")
    return next((form for pattern, form in _TEXT_FORMS if re.match(pattern, text)), None)


def describe_foreign(head: bytes) -> str | None:
    return next((what for pattern, what in _FOREIGN if re.match(pattern, head)), None)
