"""Write formats/pt2/operators.jsonl, the effects of torch's operators, from the torch that is installed."""

import json
from collections import defaultdict
from pathlib import Path

import torch

#: They reach outside the program, so graphopt treats them as it treats an operator that it does not know.
OUTSIDE = {"from_file", "_print"}
#: They return a view, though their schemas do not say so.
SECRET_VIEWS = {"_unsafe_view", "_reshape_alias", "lift", "unsafe_chunk", "unsafe_split", "dequantize"}
SECRET_VIEWS |= {"unsafe_split_with_sizes", "set", "_to_dense"}
#: An operator that is made of others may hand its input back, as dropout does. These never do.
FRESH = """
    __and__ __or__ __xor__ _fused_rms_norm adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d argsort
    avg_pool1d batch_norm concat concatenate conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d cross_entropy_loss divide group_norm gru instance_norm layer_norm linear log_softmax lstm
    matmul max max_pool1d max_pool2d max_pool3d min multiply one_hot outer pad prelu relu6 repeat_interleave
    rms_norm scaled_dot_product_attention selu softmax square std subtract true_divide upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d var where
"""


def effects(name: str, operator: torch._ops.OpOverload) -> dict[str, object]:
    arguments, returns = operator._schema.arguments, operator._schema.returns
    composite = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    shares = [a.name for a in arguments if a.alias_info and any(r.alias_info for r in returns)]
    if not shares and (name in SECRET_VIEWS or (composite and name not in FRESH.split())):
        shares = ["*"]
    return {
        "writes": [a.name for a in arguments if a.alias_info and a.alias_info.is_write],
        "shares": shares,
        "random": torch.Tag.nondeterministic_seeded in operator.tags,
    }


def main() -> None:
    groups = defaultdict(list)
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        space, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if space in ("aten", "prims") and name not in OUTSIDE:
            op = f"{name}.{overload or 'default'}"
            operator = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
            groups[json.dumps(effects(name, operator))].append(
                op if space == "aten" else f"::torch.ops.prims.{op}"
            )
    lines = (
        json.dumps(json.loads(key) | {"operators": " ".join(ops)}) for key, ops in sorted(groups.items())
    )
    Path(__file__).parents[1].joinpath("graphopt/formats/pt2/operators.jsonl").write_text(
        "\n".join(lines) + "\n"
    )


if __name__ == "__main__":
    main()
