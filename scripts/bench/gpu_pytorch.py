"""PyTorch's side of gpu.lua: gpu_pytorch.py DEVICE SECONDS "KIND VARIANT SIZE..."...

It follows gpu_lockstep.lua function for function, and the model is that of scripts/train/gpt/model.lua.
"""

import gc
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

BLOCKS = 5
WARM_UP = 3
SIXTEENTHS = (16, 14, 15, 11, 13, 9, 12, 10)

device = sys.argv[1]
on_gpu = device == "cuda"


def capture(train, inputs, labels):
    """Like lk.capture, the step copies its batch into the graph's buffers."""
    buffers = inputs.clone(), labels.clone()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP):
            train(*buffers)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        train(*buffers)

    def step(x, y):
        buffers[0].copy_(x)
        buffers[1].copy_(y)
        graph.replay()

    step.train = train  # the graph does not keep the model and the optimizer alive
    return step


def training_step(variant, model, loss_of, inputs, labels, clips=False):
    captures = variant == "captured" and on_gpu
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-4, fused=True, capturable=captures)
    if variant == "compiled":
        loss_of = torch.compile(loss_of)

    def train(x, y):
        optimizer.zero_grad()
        loss_of(x, y).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    inputs, labels = inputs.to(device), labels.to(device)
    if variant == "varying":
        lengths = [inputs.size(1) * sixteenths // 16 for sixteenths in SIXTEENTHS]
        return lambda: [train(inputs[:, :length], labels[:, :length]) for length in lengths]
    step = capture(train, inputs, labels) if captures else train
    return lambda: step(inputs, labels)


def perceptron(variant, batch, *widths):
    layers = []
    for fan_in, fan_out in zip(widths, widths[1:]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU(inplace=True)]
    model = nn.Sequential(*layers[:-1])
    inputs, labels = torch.randn(batch, widths[0]), torch.randint(widths[-1], (batch,))
    return training_step(variant, model, lambda x, y: F.cross_entropy(model(x), y), inputs, labels)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(approximate="tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        qkv = [part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2)]
        x = x + self.out(F.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, length, vocabulary, width, heads, blocks):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(blocks)), nn.LayerNorm(width))
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        return F.linear(self.blocks(x), self.tokens.weight)


def gpt2(variant, batch, length, vocabulary, *sizes, clips=False):
    model = GPT(length, vocabulary + -vocabulary % 64, *sizes)  # padded for the tensor cores, as nanoGPT does

    def loss_of(ids, labels):
        with torch.autocast(device, torch.bfloat16):
            return F.cross_entropy(model(ids).flatten(0, 1), labels.flatten())

    return training_step(variant, model, loss_of, *torch.randint(vocabulary, (2, batch, length)), clips)


def gpt2_script(*description):
    return gpt2(*description, clips=True)


def convolution(inputs, outputs, size, stride):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        first, second = convolution(inputs, width, 1, 1), convolution(width, width, 3, stride)
        self.body = nn.Sequential(first, nn.ReLU(True), second, nn.ReLU(True), convolution(width, 4 * width, 1, 1))
        self.shortcut = convolution(inputs, 4 * width, 1, stride) if inputs != 4 * width else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu_()


def resnet(variant, batch, side, width, *stages):
    layers, inputs = [convolution(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], width
    for stage, blocks in enumerate(stages):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if stage > 0 and block == 0 else 1))
            inputs = 4 * width
        width *= 2
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))

    def loss_of(images, labels):
        with torch.autocast(device, torch.bfloat16):
            return F.cross_entropy(model(images), labels)

    model.to(memory_format=torch.channels_last)
    images = torch.randn(batch, 3, side, side).to(memory_format=torch.channels_last)
    return training_step(variant, model, loss_of, images, torch.randint(1000, (batch,)))


def random(dtype, *shape):
    return torch.randn(shape, device=device, dtype=getattr(torch, dtype))


def copy(*description):
    x, y = random(*description), random(*description)
    return lambda: y.copy_(x)


def add(*description):
    x, y = random(*description), random(*description)
    return lambda: x + y


def gelu(*description):
    x = random(*description)
    return lambda: F.gelu(x, approximate="tanh")


def layer_norm(dtype, rows, columns):
    x, weight, bias = random(dtype, rows, columns), random(dtype, columns), random(dtype, columns)
    return lambda: F.layer_norm(x, (columns,), weight, bias)


def softmax(*description):
    x = random(*description)
    return lambda: x.softmax(-1)


def adamw(*description):
    parameter = nn.Parameter(random(*description))
    parameter.grad = random(*description)
    return torch.optim.AdamW([parameter], fused=True).step


KINDS = {
    kind.__name__: kind for kind in (perceptron, gpt2, gpt2_script, resnet, copy, add, gelu, layer_norm, softmax, adamw)
}


def time_block(step, count):
    started = time.perf_counter()
    for _ in range(count):
        step()
    if on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - started


def time_step(step, seconds):
    time_block(step, WARM_UP)
    count = 1
    while time_block(step, count) < seconds / BLOCKS / 1.5:
        count *= 2
    return statistics.median(time_block(step, count) / count for _ in range(BLOCKS))


def main(seconds, *jobs):
    for kind, variant, *sizes in map(str.split, jobs):
        print(f"result {time_step(KINDS[kind](variant, *map(int, sizes)), float(seconds)):g}", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


main(*sys.argv[2:])
