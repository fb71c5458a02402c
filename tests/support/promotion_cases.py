"""For each ONNX operator that PyTorch has too: a node's inputs and attributes, and the eager function."""

from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as nn


@dataclass(frozen=True)
class Case:
    eager: object
    #: A shape is an operand, and an array is an argument. The first operand has one type, the rest another.
    inputs: tuple = ((6,),)
    attrs: dict = field(default_factory=dict)
    #: Whether it is a function of real numbers, for the types that PyTorch refuses.
    real: bool = False
    broadcasts: bool = False


def ints(*values):
    return np.array(values, np.int64)


def named(names, **keywords):
    """`Op` or `Op=function`, from torch or torch.nn.functional."""
    pairs = (name.partition("=")[::2] for name in names.split())
    found = {op: name or op.lower() for op, name in pairs}
    return {
        op: Case(getattr(torch, name, None) or getattr(nn, name), **keywords) for op, name in found.items()
    }


PAIR = {"inputs": ((6,), (6,)), "broadcasts": True}
IMAGE, MATRIX, CHANNELS = (1, 2, 4, 4), (2, 3), (2,)
POOL = {"kernel_shape": (2, 2), "strides": (2, 2)}
ALL = {"keepdims": 0}
MASK = np.array([1, 0, 0, 1, 1, 0], bool)

CASES = (
    named(
        "Add Sub Mul Pow Max=maximum Min=minimum Sum=add Mod=remainder Equal=eq Greater=gt GreaterOrEqual=ge "
        "Less=lt LessOrEqual=le And=logical_and Or=logical_or Xor=logical_xor BitwiseAnd=bitwise_and "
        "BitwiseOr=bitwise_or BitwiseXor=bitwise_xor",
        **PAIR,
    )
    | named("Div", real=True, **PAIR)
    | named("Abs Neg Sign Relu Ceil Floor Round IsInf IsNaN Not=logical_not BitwiseNot=bitwise_not")
    | named(
        "Reciprocal Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Celu Elu "
        "Gelu HardSwish Mish Selu Sigmoid Softplus Softsign LeakyRelu=leaky_relu Swish=silu",
        real=True,
    )
    | named("ReduceSum=sum ReduceProd=prod ReduceMax=amax ReduceMin=amin ArgMax ArgMin", attrs=ALL)
    | named("ReduceMean=mean", attrs=ALL, real=True)
    | {
        "Mean": Case(
            lambda a, b: torch.stack(torch.broadcast_tensors(a, b)).mean(0), ((6,), (6,)), real=True
        ),
        "BitShift": Case(torch.bitwise_right_shift, attrs={"direction": "RIGHT"}, **PAIR),
        "Where": Case(torch.where, (MASK, (6,), (6,)), broadcasts=True),
        "Clip": Case(lambda x, lo, hi: torch.clamp(x, lo, hi), ((6,), (), ())),
        "PRelu": Case(nn.prelu, ((6,), (1,))),
        "Concat": Case(lambda *xs: torch.cat(xs), ((6,), (3,)), {"axis": 0}),
        "Pad": Case(
            lambda x, _, fill: nn.pad(x, (1, 2), value=fill.to(x.dtype).item()), ((6,), ints(1, 2), ())
        ),
        "ScatterElements": Case(lambda x, k, y: x.scatter(0, k, y), ((6,), ints(4, 1), (2,))),
        "ScatterND": Case(lambda x, k, y: x.index_put((k[:, 0],), y), ((6,), ints([4], [1]), (2,))),
        "MatMul": Case(torch.matmul, (MATRIX, (3, 2))),
        "Gemm": Case(lambda a, b, c: torch.addmm(c, a, b), (MATRIX, (3, 2), (2,))),
        "Einsum": Case(lambda a, b: torch.einsum("ij,jk", a, b), (MATRIX, (3, 2)), {"equation": "ij,jk->ik"}),
        "Conv": Case(nn.conv2d, (IMAGE, (2, 2, 1, 1), CHANNELS)),
        "ConvTranspose": Case(nn.conv_transpose2d, (IMAGE, (2, 2, 1, 1), CHANNELS)),
        "MaxPool": Case(lambda x: nn.max_pool2d(x, 2), (IMAGE,), POOL),
        "AveragePool": Case(lambda x: nn.avg_pool2d(x, 2), (IMAGE,), POOL),
        "GlobalMaxPool": Case(lambda x: x.amax((2, 3), True), (IMAGE,)),
        "GlobalAveragePool": Case(lambda x: x.mean((2, 3), True), (IMAGE,), real=True),
        "LayerNormalization": Case(
            lambda x, w, b: nn.layer_norm(x, (3,), w, b), (MATRIX, (3,), (3,)), real=True
        ),
        "InstanceNormalization": Case(
            lambda x, w, b: nn.instance_norm(x, weight=w, bias=b), (IMAGE, CHANNELS, CHANNELS), real=True
        ),
        "GroupNormalization": Case(
            lambda x, w, b: nn.group_norm(x, 1, w, b), (IMAGE, CHANNELS, CHANNELS), {"num_groups": 1}, True
        ),
        "BatchNormalization": Case(
            lambda x, w, b, mean, var: nn.batch_norm(x, mean, var, w, b), (IMAGE, *[CHANNELS] * 4), real=True
        ),
        "Softmax": Case(lambda x: torch.softmax(x, -1), real=True),
        "LogSoftmax": Case(lambda x: torch.log_softmax(x, -1), real=True),
        "HardSigmoid": Case(nn.hardsigmoid, attrs={"alpha": 1 / 6}, real=True),
        "ThresholdedRelu": Case(lambda x: nn.threshold(x, 1, 0) * 1.0, real=True),
        "Shrink": Case(nn.hardshrink, real=True),
        "LpNormalization": Case(lambda x: nn.normalize(x, dim=-1), real=True),
        "Det": Case(torch.linalg.det, ((2, 2),), real=True),
        "ReduceL1": Case(lambda x: x.abs().sum(), attrs=ALL),
        "ReduceL2": Case(torch.linalg.vector_norm, attrs=ALL, real=True),
        "ReduceSumSquare": Case(lambda x: x.square().sum(), attrs=ALL),
        "ReduceLogSum": Case(lambda x: x.sum().log(), attrs=ALL, real=True),
        "ReduceLogSumExp": Case(lambda x: x.logsumexp(0), attrs=ALL, real=True),
        "CumSum": Case(lambda x, _: x.cumsum(0), ((6,), np.array(0))),
        "TopK": Case(lambda x, _: x.topk(2).values, ((6,), ints(2))),
        "Reshape": Case(lambda x, _: x.reshape(2, 3), ((6,), ints(2, 3))),
        "Gather": Case(lambda x, k: x[k], ((6,), ints(4, 1))),
        "Transpose": Case(lambda x: x.T, (MATRIX,)),
    }
)
