"""train.py under torch.profiler. Each rank's trace goes into the folder that TRACE_FOLDER names."""

import os

import ranks
import train
from torch.profiler import ProfilerActivity, profile

rank, device = ranks.join()
with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
    train.train(train.parse_arguments(), rank, device)
profiler.export_chrome_trace(os.path.join(os.environ["TRACE_FOLDER"], f"rank{rank}.json"))
ranks.leave()
