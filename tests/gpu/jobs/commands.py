"""Lets a training loop run as many steps as it is told to, with or without a fault, and time them.

Each rank reads one JSON object a line from its input, and ends when the input does:
  steps         how many to run
  loader_s      how long this rank's loader takes for one step's batches
  pause_s       how long this rank stands still before each step in `pause_before`, which counts from 0
  collect       whether it spends those pauses collecting garbage
  profile       a file for torch.profiler's trace of these steps
It answers with "done" and the time in seconds of each step but the first, which began with an idle GPU.
"""

import gc
import json
import multiprocessing
import sys
import time

import ranks
import torch


class Commands:
    def __init__(self):
        self.loader_s = multiprocessing.RawValue("d", 0)  # Shared with the loader's workers.
        self._command, self._ends, self._profiler = {}, [], None

    def wait(self):
        """Returns whether there is a further command."""
        line = sys.stdin.readline()
        if not line:
            return False
        self._command, self._ends = json.loads(line), []
        self.loader_s.value = self._command.get("loader_s", 0)
        if "profile" in self._command:
            self._profiler = torch.profiler.profile()
            self._profiler.start()
        return True

    def begin_step(self):
        if len(self._ends) in self._command.get("pause_before", ()):
            until = time.monotonic() + self._command["pause_s"]
            while self._command.get("collect") and time.monotonic() < until:
                gc.collect()
            time.sleep(max(until - time.monotonic(), 0))

    def end_step(self):
        """Returns whether to go on."""
        last = len(self._ends) + 1 == self._command["steps"]
        # A host may run ahead of its GPU, so the sum of the times is only true between two synchronisations.
        if last or not self._ends:
            ranks.synchronize()
        self._ends.append(time.perf_counter())
        if self._profiler:
            self._profiler.step()
        if not last:
            return True
        if self._profiler:
            self._profiler.stop()
            self._profiler.export_chrome_trace(self._command["profile"])
            self._profiler = None
        print("\ndone", json.dumps([end - start for start, end in zip(self._ends, self._ends[1:])]), flush=True)
        return self.wait()


class RandomTokens(torch.utils.data.Dataset):
    """Sequences that take as long to load as the command says."""

    def __init__(self, commands, sequences_a_step, length, vocabulary):
        self._loader_s, self._sequences_a_step = commands.loader_s, sequences_a_step
        self._length, self._vocabulary = length, vocabulary

    def __len__(self):
        return 500_000

    def __getitem__(self, index):
        if self._loader_s.value:
            time.sleep(self._loader_s.value / self._sequences_a_step)
        tokens = torch.randint(self._vocabulary, (self._length,))
        return {"input_ids": tokens, "labels": tokens}
