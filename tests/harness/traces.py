"""Small traces in other tools' formats, made up here."""

STEPS = 3


def kineto(rank, world_size=2):
    """A data-parallel job: each step has a forward kernel, a backward one, an all-reduce and an optimizer's kernel."""
    events = [{"ph": "M", "name": "thread_name", "pid": 7, "tid": 8, "args": {"name": "thread 8 (pt_autograd_0)"}}]
    reduction = {"Collective name": "allreduce", "Process Group Name": "0", "In msg nelems": 4096, "dtype": "Float"}
    work = [("gemm", 7, 100), ("gemm_grad", 8, 200), ("ncclDevKernel_AllReduce_Sum_f32", 8, 50), ("adam", 7, 20.125)]

    def add(category, name, thread, time, duration, args):
        events.append(dict(ph="X", cat=category, name=name, pid=7, tid=thread, ts=time, dur=duration, args=args))

    for step in range(STEPS):
        time = 1000 * (step + 1)
        add("user_annotation", f"ProfilerStep#{step}", 7, time, 999, {})
        for name, thread, duration in work:
            ids = {"correlation": len(events), "device": 0, "stream": 7}
            if "nccl" in name:
                add("cpu_op", "record_param_comms", thread, time + 1, 5, reduction)
            add("cuda_runtime", "cudaLaunchKernel", thread, time + 2, 1, ids)
            add("kernel", name, 7, time + 8, duration, ids)
            time += duration + 10
    group = {"pg_name": "0", "pg_desc": "default_pg", "pg_size": world_size, "ranks": []}
    return {
        "distributedInfo": {"rank": rank, "world_size": world_size, "pg_config": [group]},
        "host_name": f"node{rank}",
        "baseTimeNanoseconds": 1_700_000_000_000_000_000,
        "traceEvents": events,
    }


def ndtimeline():
    """Two stages of two replicas, each with one of its two tensor ranks, and two microbatches in each sampled step."""
    events = []

    def add(pp, dp, lane, name, step, number, time, duration):
        args = {"step": 10 * step, "model_chunk": 0, "seq_id": number}
        place = {"pid": dp, "tid": 5 * (4 * pp + 2 * dp) + lane}
        events.append(dict(ph="X", cat=name, name=name, ts=5000 * step + time, dur=duration, args=args, **place))
        events.append(dict(ph="M", name="thread_name", args={"name": f"PP rank {pp}, TP rank 0, lane"}, **place))

    for step, dp in ((step, dp) for step in range(STEPS) for dp in range(2)):
        for number in range(2):
            time = 700 * number
            add(0, dp, 0, "forward-compute", step, number, time, 100)
            add(0, dp, 1, "forward-send", step, number, time + 100, 10)
            add(1, dp, 1, "forward-recv", step, number, time + 100, 10)
            add(1, dp, 0, "forward-compute", step, number, time + 110, 100)
            add(1, dp, 0, "backward-compute", step, number, time + 210, 200)
            add(1, dp, 1, "backward-send", step, number, time + 410, 10)
            add(0, dp, 1, "backward-recv", step, number, time + 410, 10)
            add(0, dp, 0, "backward-compute", step, number, time + 420, 200)
        for pp in range(2):
            add(pp, dp, 0, "gc", step, 0, 1390, -pp)
            add(pp, dp, 3, "grads-reduce-scatter", step, 0, 1400, 50)
            add(pp, dp, 0, "optimizer", step, 0, 1450, 30)
    return events[::-1]
