"""PyTorch's half of replay.lua. It runs OpInfo's samples, and writes down each call with its results and gradients.

    record.py FOLDER              writes FOLDER/index.json, which lists every op and the dtypes that it has on the CPU
    record.py FOLDER OP.DTYPE...  writes FOLDER/OP.DTYPE.json, and its tensors in FOLDER/OP.DTYPE.safetensors

A call is recorded as Python makes it. This file knows nothing about Lockstep but its dtypes.
"""

import collections
import contextlib
import functools
import inspect
import json
import math
import os
import re
import struct
import sys
import unittest.mock
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db

DTYPES = {"float64": "F64", "float32": "F32", "bfloat16": "BF16", "float16": "F16",
          "int64": "I64", "int32": "I32", "uint8": "U8", "bool": "BOOL"}


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def write_whole(path, contents):
    """Another replay may be reading the folder, so a file appears all at once."""
    with open(f"{path}.{os.getpid()}", "wb") as file:
        file.write(contents)
    os.replace(file.name, path)


class Archive:
    """Holds the elements of many tensors, end to end, in one vector for each dtype."""

    def __init__(self):
        self.bytes = collections.defaultdict(bytearray)

    def add(self, tensor):
        name = dtype_name(tensor.dtype)
        if name not in DTYPES or tensor.layout != torch.strided:
            return {"foreign": f"a {name} tensor with the layout {dtype_name(tensor.layout)}"}
        first = len(self.bytes[name]) // tensor.element_size()
        dense = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
        self.bytes[name] += dense.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
        return {"tensor": name, "first": first, "shape": list(tensor.shape), "requires_grad": tensor.requires_grad}

    def encode(self, value):
        if torch.is_tensor(value):
            return self.add(value)
        if isinstance(value, (list, tuple)):
            return {"list": [self.encode(item) for item in value], "is_tuple": isinstance(value, tuple)}
        if isinstance(value, slice):
            return {"slice": [value.start, value.stop, value.step]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format, torch.device)):
            return dtype_name(value)
        return {"ellipsis": True} if value is Ellipsis else {"foreign": f"a Python {type(value).__name__}"}

    def safetensors(self):
        header, offset = {}, 0
        for name, data in self.bytes.items():
            count = len(data) // getattr(torch, name).itemsize
            header[name] = {"dtype": DTYPES[name], "shape": [count], "data_offsets": [offset, offset + len(data)]}
            offset += len(data)
        text = json.dumps(header).encode()
        return b"".join([struct.pack("<Q", len(text)), text, *self.bytes.values()])


def leaves(value):
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, (list, tuple)) else [value]


def copied(value, convert=lambda tensor: tensor):
    """Gives each tensor memory of its own, and makes it a leaf, as it will be in the replay."""
    if torch.is_tensor(value) and value.layout == torch.strided:
        fresh = convert(value.detach()).clone(memory_format=torch.contiguous_format)
        return fresh.requires_grad_(value.requires_grad)
    if isinstance(value, dict):
        return {key: copied(item, convert) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(copied(item, convert) for item in value)
    return value


def public_functions(name):
    """The functions and methods that an op may stand for, each as its owner and its name there."""
    *path, last = name.split(".")
    candidates = [(functools.reduce(getattr, path, torch), last)]
    candidates += [] if path else [(torch.Tensor, last), (torch.Tensor, last + "_")]
    return [found for found in candidates if inspect.isroutine(getattr(*found, None)) and not last.startswith("__")]


def is_only_in_place(name):
    """OpInfo lists uniform_ and its kin without the underscore."""
    return "." not in name and not hasattr(torch, name) and [own for _, own in public_functions(name)] == [name + "_"]


class Intercepted(Exception):
    pass


def intercept(function, *args, **kwargs):
    raise Intercepted(function, args, kwargs)


def actual_call(info, args, kwargs):
    """Some OpInfos wrap their op in a function that reorders the arguments. This finds the call that it makes."""
    if getattr(info.op, "__name__", "") == "<lambda>":
        with contextlib.ExitStack() as stack:
            for owner, name in public_functions(info.name):
                replacement = functools.partial(intercept, getattr(owner, name))
                method = functools.partialmethod(replacement) if owner is torch.Tensor else replacement
                stack.enter_context(unittest.mock.patch.object(owner, name, method))
            try:
                info.op(*args, **kwargs)
            except Intercepted as call:
                return call.args
    return info.op, args, kwargs


def parameter_names(name, function):
    """For each position, the names that PyTorch's overloads give to a parameter of integers there."""
    names = collections.defaultdict(set)
    with contextlib.suppress(ValueError, TypeError):
        for position, parameter in enumerate(inspect.signature(function).parameters):
            names[position].add(parameter)
    packet = getattr(torch.ops.aten, name.removeprefix("nn.functional.").replace(".", "_"), None)
    for overload in packet.overloads() if packet and inspect.isbuiltin(function) or packet and not names else []:
        for position, parameter in enumerate(getattr(packet, overload)._schema.arguments):
            if not parameter.kwarg_only and "int" in str(parameter.type).lower():
                names[position].add(parameter.name)
    return [sorted(names[position]) for position in range(max(names, default=-1) + 1)]


def weights_like(result):
    """The twin of weights_like in check.lua. Every dtype holds these numbers exactly."""
    return ((torch.arange(1, result.numel() + 1) * 7 % 11 - 4.5) / 4).to(result.dtype).reshape(result.shape)


def observe(function, args, kwargs):
    """Returns the results, and the gradient of each input that asks for one."""
    results = leaves(function(*args, **kwargs))
    inputs = [x for x in leaves([args, kwargs]) if torch.is_tensor(x) and x.requires_grad]
    outputs = [y for y in results if torch.is_tensor(y) and y.requires_grad]
    if not inputs or not outputs:
        return results, []
    try:
        weights = [weights_like(y) for y in outputs]
        return results, torch.autograd.grad(outputs, inputs, weights, allow_unused=True, materialize_grads=True)
    except RuntimeError:  # PyTorch has the op, but not this derivative
        return results, []


def record_call(info, sample, archive):
    function, args, kwargs = actual_call(info, (sample.input, *sample.args), sample.kwargs)
    args, kwargs = copied(args), copied(kwargs)
    in_place = re.fullmatch("[a-z_]*[a-z]_", function.__name__) is not None
    if in_place:
        args[0].requires_grad_(False)
    call = {"method": function.__name__ if in_place else None, "names": parameter_names(info.name, function),
            "args": [archive.encode(value) for value in args],
            "kwargs": {key: archive.encode(kwargs[key]) for key in sorted(kwargs)}}
    wide = copied([args, kwargs], lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)

    state = torch.get_rng_state()
    results, gradients = observe(function, args, kwargs)
    call["is_random"] = info.has_nondeterministic_output or not torch.equal(state, torch.get_rng_state())
    call["results"] = [archive.encode(value) for value in results]
    call["gradients"] = [archive.encode(value) for value in gradients]

    # Where PyTorch's own rounding shows, its answer in float64 is recorded too.
    with contextlib.suppress(Exception):
        for kind, rounded, exact in zip(("results", "gradients"), (results, gradients), observe(function, *wide)):
            for entry, low, high in zip(call[kind], rounded, exact):
                if torch.is_tensor(low) and low.is_floating_point() and low.shape == high.shape:
                    slack = max(2 * torch.finfo(low.dtype).eps, 1e-10 if low.dtype == torch.float64 else 1e-5)
                    if not call["is_random"] and not low.double().allclose(high.double(), slack, slack, True):
                        entry["exact"] = archive.add(high)
    return call


def record(folder, name, dtype):
    archive, calls, failed = Archive(), [], 0
    for info in op_db:
        if info.name != name or not info.supports_dtype(dtype, "cpu"):
            continue
        requires_grad = dtype in info.supported_backward_dtypes("cpu") and dtype.is_floating_point
        torch.manual_seed(0)
        for sample in list(info.sample_inputs("cpu", dtype, requires_grad=requires_grad)):
            try:
                calls.append(record_call(info, sample, archive))
            except Exception:
                failed += 1
    stem = f"{folder}/{name}.{dtype_name(dtype)}"
    write_whole(f"{stem}.safetensors", archive.safetensors())
    write_whole(f"{stem}.json", json.dumps({"calls": calls, "failed_in_pytorch": failed}).encode())


def main(folder, *wanted):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.makedirs(folder, exist_ok=True)
    dtypes = collections.defaultdict(set)
    for info in op_db:
        dtypes[info.name] |= {dtype_name(dtype) for dtype in info.supported_dtypes("cpu")}
    ops = {name: [dtype for dtype in DTYPES if dtype in dtypes[name]] for name in dtypes}
    in_place = {name: name + "_" for name in ops if is_only_in_place(name)}
    index = {"version": torch.__version__, "ops": ops, "in_place": in_place}
    write_whole(f"{folder}/index.json", json.dumps(index).encode())
    for item in wanted:
        name, dtype = item.rsplit(".", 1)
        record(folder, name, getattr(torch, dtype))


if __name__ == "__main__":
    main(*sys.argv[1:])
