"""A Python job on the fake libraries. It runs each line of its input, and then prints "done" and the line's value.

`gpu("...")` runs commands of job.cc. The functions below stand in known places.
"""

import ctypes
import gc
import os
import subprocess
import sys
import threading
import time

FAKES = os.environ["FAKES"]
# CUDA comes first and NCCL later, as when a library is imported in mid-run.
ctypes.CDLL(f"{FAKES}/libcuda.so.1", mode=os.RTLD_GLOBAL).cuInit(0)
execute = ctypes.CDLL(f"{FAKES}/late/libjob.so").FakeExecute


def gpu(commands):
    execute(commands.encode())  # at gpu


def sleep():
    time.sleep(600)  # at sleep


def recurse(depth):
    return recurse(depth - 1) if depth else sleep()  # at recurse


def batches():
    yield 1
    yield sleep()  # at batches


def consume():
    for _ in batches():  # at consume
        pass


def 读取_données():
    # Names of one, two and four bytes a character, and a file's name that is no UTF-8.
    exec(compile("def é():\n\n  𠮷()\ndef 𠮷(): sleep()\né()", "/data/caf\udce9 \x1b[2J.py", "exec"), {"sleep": sleep})


def in_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def hold_gil():
    ctypes.PyDLL(None).sleep(600)  # at hold_gil


class Samples:
    def __getitem__(self, index):
        time.sleep(600)  # at __getitem__


def fork_worker():
    if os.fork() == 0:
        Samples()[0]


def spawn_worker():
    code = "import time\ndef spawned(): time.sleep(600)\nspawned()"
    return subprocess.Popen([sys.executable, "-c", code]).pid


def forward():
    gpu("eager 3")  # at forward


def reduce_gradients():
    gpu("nccl 1 50 AllReduce:4096")  # at reduce_gradients


def collect():
    garbage = [[] for _ in range(300_000)]
    began = time.monotonic()
    while time.monotonic() < began + 0.3:
        gc.collect()
    return len(garbage)


def load():
    time.sleep(0.3)  # at load


def step(prepare=load):
    forward()
    prepare()
    forward()
    reduce_gradients()


for text in sys.stdin:
    print("done", eval(text), flush=True)
