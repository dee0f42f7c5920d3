"""Trains GPT-2 small in bf16 on random tokens, as its input's lines tell it to. Each is answered with "done".

  launch-bound N, gpu-bound N   makes N steps of 1 x 128 or 16 x 1024 tokens; answers their seconds, as JSON
  padded N                      as gpu-bound, with the vocabulary padded to a multiple of 64, which is much quicker
  until-told                    makes launch-bound steps until the next line comes; answers likewise
  turns [WORKLOAD, N, IN, OUT]  makes N steps, taking turns with another process through two named pipes; answers
                                the seconds of its own turns in each
  call FUNCTION                 one of the library named by the first argument
  profiler-start, profiler-stop torch.profiler, for CUDA only
"""

import contextlib
import ctypes
import gc
import json
import os
import select
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, LAYERS, WORDS, CONTEXT = 768, 12, 12, 50257, 1024
PADDED_WORDS = 50304
LAYERS_PER_TURN = 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(PADDED_WORDS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList([*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH)])

    def forward(self, tokens, words, pause):
        x = self.words(tokens) + self.places.weight[: tokens.shape[1]]
        for index, block in enumerate(self.blocks, 1):
            x = block(x)
            if pause and index % LAYERS_PER_TURN == 0:
                pause()
                x.register_hook(lambda _: pause())
        return functional.cross_entropy(functional.linear(x, self.words.weight[:words]).flatten(0, 1), tokens.flatten())


@contextlib.contextmanager
def on_one_core():
    """Pins the two launching threads, which take turns. Where they wake up is most of a launch-bound step's noise."""
    cores = os.sched_getaffinity(0)
    tasks = Path("/proc/self/task").iterdir()
    threads = [os.getpid(), *(int(task.name) for task in tasks if "pt_autograd" in (task / "comm").read_text())]
    for thread in threads:
        os.sched_setaffinity(thread, {max(cores)})
    yield
    for thread in threads:
        os.sched_setaffinity(thread, cores)


class Turns:
    """Whoever has read the one byte that is in the two pipes may run."""

    def __init__(self, own_pipe, other_pipe):
        self.own, self.other = own_pipe, other_pipe
        self.waited_s = 0

    def pause(self):
        began = time.perf_counter()
        self.other.write(b".")
        self.own.read(1)
        self.waited_s += time.perf_counter() - began


def main():
    torch.set_default_device("cuda")
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    small, large = torch.randint(WORDS, (1, 128)), torch.randint(WORDS, (16, CONTEXT))
    batches = {"launch-bound": (small, WORDS), "gpu-bound": (large, WORDS), "padded": (large, PADDED_WORDS)}
    torch.set_default_device(None)

    def step(batch, pause=None):
        began = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(*batch, pause)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    def steps_in_turns(workload, count, *pipes):
        with open(pipes[0], "r+b", buffering=0) as own, open(pipes[1], "r+b", buffering=0) as other, on_one_core():
            turns, times = Turns(own, other), []
            own.read(1)
            for _ in range(count):
                turns.waited_s = 0
                # A GPU that sets the pace would go on working during the other's turn.
                times.append(step(batches[workload], turns.pause if workload == "launch-bound" else None))
                times[-1] -= turns.waited_s
                turns.pause()
            other.write(b".")
        if workload != "launch-bound":
            torch.cuda.empty_cache()
        return times

    step(batches["launch-bound"])
    gc.disable()
    for line in sys.stdin.buffer.raw:
        command, _, argument = line.decode().strip().partition(" ")
        times = []
        if command in batches:
            step(batches[command])
            with on_one_core():
                times = [step(batches[command]) for _ in range(int(argument))]
            torch.cuda.empty_cache()  # Many copies share the GPU.
        elif command == "until-told":
            step(batches["launch-bound"])
            with on_one_core():
                while not select.select([sys.stdin], [], [], 0)[0]:
                    times.append(step(batches["launch-bound"]))
        elif command == "turns":
            times = steps_in_turns(*json.loads(argument))
        elif command == "call":
            assert getattr(ctypes.CDLL(sys.argv[1]), argument)() == 0
        elif command == "profiler-start":
            profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            profiler.start()
        elif command == "profiler-stop":
            profiler.stop()
        print("done", json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
