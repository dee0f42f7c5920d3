"""Reads the stacks of a process that makes and ends threads and code without pause.

Usage: PYTHON stack_churn.py build/tests/bin/libstack_churn.so SAMPLES
"""

import ctypes
import itertools
import json
import sys
import threading
import time

sample = ctypes.CDLL(sys.argv[1]).SampleOwnStacks
sample.argtypes, sample.restype = [ctypes.c_int64], ctypes.c_int64
samples = int(sys.argv[2])
done = threading.Event()
numbers = itertools.count()


def run_new_code(number):
    """Deep enough to take several chunks of frames, which are unmapped again."""
    source = f"def f{number}(n):\n  yield from f{number}(n - 1) if n else [g(400)]\n"
    source += f"def g(n): return n and g(n - 1)\nlist(f{number}({number % 40}))"
    exec(compile(source, f"made{number}.py", "exec"), {})


def churn():
    while not done.is_set():
        thread = threading.Thread(target=run_new_code, args=[next(numbers)])
        thread.start()
        thread.join()


churners = [threading.Thread(target=churn) for _ in range(3)]
for churner in churners:
    churner.start()
began = time.thread_time()
stacks = sample(samples)
cpu_us = 1e6 * (time.thread_time() - began) / samples
done.set()
print(
    json.dumps({"samples": samples, "stacks": stacks, "threads_made": next(numbers), "cpu_us_a_sample": round(cpu_us)})
)
