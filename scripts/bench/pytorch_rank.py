"""One rank of PyTorch's side, under torchrun: pytorch_rank.py DEVICE SECONDS KIND SIZE...

It follows lockstep_rank.lua function for function, and that file explains the timing.
"""

import os
import re
import statistics
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

BLOCKS = 9

on_gpu = sys.argv[1] == "cuda"
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")


def training_step(module, inputs, labels):
    model = module.to(device)
    if dist.get_world_size() > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    inputs, labels = inputs.to(device), labels.to(device)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(approximate="tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        batch, length, width = x.shape
        parts = self.qkv(self.norm(x)).chunk(3, 2)
        qkv = [part.view(batch, length, self.heads, width // self.heads).transpose(1, 2) for part in parts]
        y = F.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.out(y.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, length, vocabulary, width, heads, blocks):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(blocks)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions))).flatten(0, 1)


def all_reduce(size):
    values = torch.zeros(size // 4, device=device)
    return lambda: dist.all_reduce(values)


def perceptron(batch, *widths):
    layers = []
    for fan_in, fan_out in zip(widths, widths[1:]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU(inplace=True)]
    return training_step(nn.Sequential(*layers[:-1]), torch.randn(batch, widths[0]), torch.randint(widths[-1], (batch,)))


def convnet(batch):
    def stage(inputs, outputs):
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True), nn.MaxPool2d(2)
        )

    module = nn.Sequential(
        stage(1, 32), stage(32, 64), nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(inplace=True), nn.Linear(128, 10)
    )
    return training_step(module, torch.randn(batch, 1, 28, 28), torch.randint(10, (batch,)))


def transformer(batch, length, vocabulary, *sizes):
    ids, labels = torch.randint(vocabulary, (batch, length)), torch.randint(vocabulary, (batch * length,))
    return training_step(Transformer(length, vocabulary, *sizes), ids, labels)


KINDS = {kind.__name__: kind for kind in (all_reduce, perceptron, convnet, transformer)}


def largest_of_ranks(value):
    values = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


def time_block(step, count):
    started = time.perf_counter()
    for _ in range(count):
        step()
    if on_gpu:
        torch.cuda.synchronize()
    return largest_of_ranks(time.perf_counter() - started)


def time_step(step, seconds):
    cold = time_block(step, 1)
    if seconds == 0:
        return cold
    time_block(step, 1)
    count = 1
    while time_block(step, count) < seconds / BLOCKS / 1.5:
        count *= 2
    return statistics.median(time_block(step, count) / count for _ in range(BLOCKS))


def peak_resident_kib():
    with open("/proc/self/status") as status:
        return int(re.search(r"VmHWM:\s*(\d+)", status.read())[1])


def main(seconds, kind, *sizes):
    torch.set_num_threads(1)
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    step_seconds = time_step(KINDS[kind](*map(int, sizes)), float(seconds))
    peak = largest_of_ranks(peak_resident_kib())
    if dist.get_rank() == 0:
        print(f"result {step_seconds:g} {peak:.0f}")
    dist.destroy_process_group()


main(*sys.argv[2:])
