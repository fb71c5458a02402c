"""A stand-in for the NVIDIA driver, under the real cuda-bindings, so that their marshalling is exercised.

A library cannot be unloaded, so this runs as a process of its own and prints what happened as JSON.
Kernels run in the host build. It shows that the calls are well formed, not that a GPU accepts them.
"""

import ctypes
import json
import subprocess
import sys
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from pathlib import Path

import numpy as np
from kernel_builds import BY_SYMBOL, launch

from graphopt.errors import CannotVerifyError
from graphopt.kernels import cuda, host
from graphopt.kernels.backend import THREADS
from graphopt.kernels.choice import on_backend
from graphopt.kernels.structured import backward, forward

STUB = """
extern "C" {
void* (*resolve)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
    *function = resolve(name);
    return 0;
}
}
"""
OUT_OF_MEMORY, NO_DEVICE, ILLEGAL_ADDRESS = 2, 100, 700
CONTEXT, DEVICE = 0xC0, 0

callbacks, memory, modules, contexts, calls, failing, misuse = {}, {}, [], [], [], {}, []
facts = {"driver": 13000, 75: 9, 76: 0}


def entry(*types):
    def register(function):
        def wrapper(*arguments):
            calls.append(function.__name__)
            if status := failing.get(function.__name__):
                return status
            try:
                function(*arguments)
            except Exception as error:
                misuse.append(f"{function.__name__}: {error!r}")
                return 1
            return 0

        callbacks[function.__name__.encode()] = ctypes.CFUNCTYPE(c_int, *types)(wrapper)

    return register


@entry(c_uint)
def cuInit(flags):
    assert flags == 0


@entry(POINTER(c_int), c_int)
def cuDeviceGet(device, ordinal):
    device[0] = ordinal


@entry(c_void_p, c_int, c_int)
def cuDeviceGetName(name, length, device):
    assert length > 9 and device == DEVICE
    ctypes.memmove(name, b"Fake GPU\0", 9)


@entry(POINTER(c_int))
def cuDriverGetVersion(version):
    version[0] = facts["driver"]


@entry(POINTER(c_int), c_int, c_int)
def cuDeviceGetAttribute(value, attribute, device):
    value[0] = facts[attribute]


@entry(POINTER(c_void_p), c_int)
def cuDevicePrimaryCtxRetain(context, device):
    context[0] = CONTEXT


@entry(c_void_p)
def cuCtxPushCurrent(context):
    contexts.append(context)


@entry(POINTER(c_void_p))
def cuCtxPopCurrent(context):
    context[0] = contexts.pop()


@entry(POINTER(c_void_p), c_void_p)
def cuModuleLoadData(module, image):
    assert contexts == [CONTEXT]
    modules.append("cubin" if ctypes.string_at(image, 4) == b"\x7fELF" else ctypes.string_at(image).decode())
    module[0] = len(modules)


@entry(POINTER(c_void_p), c_void_p, c_char_p)
def cuModuleGetFunction(function, module, name):
    assert modules[module - 1] == "cubin" or f".entry {name.decode()}(" in modules[module - 1]
    function[0] = 1 + list(BY_SYMBOL).index(name.decode())


@entry(POINTER(c_ulonglong), c_size_t)
def cuMemAlloc(address, size):
    assert contexts == [CONTEXT] and size > 0
    block = np.empty(size, np.uint8)
    address[0] = block.ctypes.data
    memory[block.ctypes.data] = block


@entry(c_ulonglong)
def cuMemFree(address):
    assert contexts == [CONTEXT]
    del memory[address]


@entry(c_ulonglong, c_void_p, c_size_t)
def cuMemcpyHtoD(target, source, size):
    assert memory[target].size == size
    ctypes.memmove(target, source, size)


@entry(c_void_p, c_ulonglong, c_size_t)
def cuMemcpyDtoH(target, source, size):
    assert memory[source].size == size
    ctypes.memmove(target, source, size)


@entry(c_void_p)
def cuStreamSynchronize(stream):
    assert stream is None


@entry(c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
def cuLaunchKernel(function, blocks, *rest):
    *shape, stream, pointers, extra = rest
    assert (shape, stream, extra, contexts) == ([1, 1, THREADS, 1, 1, 0], None, None, [CONTEXT])
    kernel = list(BY_SYMBOL.values())[function - 1]
    types = [c_ulonglong] * 4 + [c_float] * 2
    *addresses, count, a, b = (kind.from_address(pointers[i]).value for i, kind in enumerate(types))
    assert all(memory[address].size == count * kernel.dtype.itemsize for address in addresses)
    launch(kernel, *addresses, count, (a, b), blocks=blocks)


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def resolve(name):
    return ctypes.cast(callbacks.get(name), c_void_p).value


def attempt(work, failures=(), changed=()):
    """Run `work` on a newly opened device, with some calls failing and some facts changed."""
    before = dict(facts)
    failing.update(failures)
    facts.update(changed)
    calls.clear()
    cuda.open_backend.cache_clear()
    try:
        result = work()
    except CannotVerifyError as error:
        result = str(error)
    state = {"result": result, "calls": list(calls), "held": len(memory), "contexts": len(contexts)}
    for each in (failing, memory, contexts):
        each.clear()
    facts.update(before)
    return state


def main(folder):
    path = Path(folder, "libcuda.so.1")
    command = [
        *host.find_compiler(),
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-xc++",
        "-",
        "-o",
        path,
    ]
    subprocess.run(command, input=STUB.encode(), check=True)
    c_void_p.in_dll(ctypes.CDLL(str(path)), "resolve").value = ctypes.cast(resolve, c_void_p).value
    x, gradient = np.random.default_rng(0).normal(size=(2, 5003)).astype(np.float16)

    def run(backend):
        y = forward("selu", x, backend=backend, alpha=0.7, scale=1.3)
        return [y, forward("relu", x, backend=backend), backward("elu", gradient, x, backend=backend)]

    def agrees():
        return bool(np.array_equal(run("cuda"), run("host")))

    def automatic():
        return on_backend("auto", lambda backend: run(backend) and f"{backend.name}: {backend.description}")

    report = {"healthy": attempt(agrees), "auto": attempt(automatic)}
    report["failing"] = {
        name: attempt(agrees, {name: ILLEGAL_ADDRESS}) for name in set(report["healthy"]["calls"])
    }
    sticky = dict.fromkeys(["cuStreamSynchronize", "cuMemFree"], ILLEGAL_ADDRESS)
    report["sticky"] = attempt(agrees, sticky)
    report["full"] = attempt(automatic, {"cuMemAlloc": OUT_OF_MEMORY})
    report["no device"] = attempt(agrees, {"cuInit": NO_DEVICE})
    report["old driver"] = attempt(agrees, changed={"driver": 12080})
    report["old gpu"] = attempt(agrees, changed={75: 6, 76: 1})
    report["new gpu"] = attempt(automatic, changed={75: 99})
    print(json.dumps(report | {"misuse": misuse}))


if __name__ == "__main__":
    main(sys.argv[1])
