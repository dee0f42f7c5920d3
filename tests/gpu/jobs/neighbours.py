"""A PyTorch or JAX process with other libraries in it, that takes commands as jobs/kernels.cu does.

Usage: neighbours.py torch|jax [grpc]   With `grpc`, that is loaded and used before CUDA is.

  spin N                        N spinning kernels; answers the microseconds of all but the first, by CUDA events
  profiler-start, profiler-stop torch.profiler; the latter answers how many spinning kernels it saw
  tolist SECONDS                a kernel of about that length, and Tensor.tolist() behind it
  grpc                          calls a gRPC server of its own over loopback, and answers the reply
  load                          sums a data set that forked DataLoader workers read, twice; answers the sum
  multiply N                    N matrix products in JAX; answers an element of the result
  profile FOLDER N              the same under JAX's profiler, each product a step
"""

import sys
from concurrent.futures import ThreadPoolExecutor


def torch_commands():
    import torch
    from torch.profiler import ProfilerActivity, profile

    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    profilers = []

    def spin(count):
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The others are launched while this one runs, so that no gap lies between the events.
        torch.cuda._sleep(100_000_000)
        before.record()
        for _ in range(int(count) - 1):
            torch.cuda._sleep(4_000_000)
        after.record()
        torch.cuda.synchronize()
        return before.elapsed_time(after) * 1000

    def start():
        profilers.append(profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]))
        profilers[-1].start()

    def stop():
        profilers[-1].stop()
        return sum("spin_kernel" in event.name for event in profilers[-1].events())

    def load():
        loader = torch.utils.data.DataLoader(
            range(64), batch_size=8, num_workers=3, pin_memory=True, multiprocessing_context="fork"
        )
        return sum(batch.cuda().sum().item() for _ in range(2) for batch in loader)

    def tolist(seconds):
        torch.cuda._sleep(int(float(seconds) * 2e9))
        return torch.ones(4, device="cuda").tolist()

    return {"tolist": tolist, "spin": spin, "profiler-start": start, "profiler-stop": stop, "load": load}


def jax_commands():
    import jax

    assert jax.default_backend() == "gpu"
    product = jax.jit(lambda matrix: matrix @ matrix / 256)
    ones = product(jax.numpy.ones((256, 256))).block_until_ready()

    def multiply(count):
        matrix = ones
        for _ in range(int(count)):
            matrix = product(matrix)
        return jax.device_get(matrix)[0, 0]

    def profile(folder, count):
        matrix = ones
        with jax.profiler.trace(folder):
            for step in range(int(count)):
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    matrix = product(matrix).block_until_ready()

    return {"multiply": multiply, "profile": profile}


def call_grpc():
    import grpc

    handler = grpc.unary_unary_rpc_method_handler(lambda request, _context: request.upper())
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("echo", {"Shout": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        reply = channel.unary_unary("/echo/Shout")(b"hello", timeout=30)
    server.stop(0).wait()
    return reply.decode()


def main():
    if "grpc" in sys.argv:
        call_grpc()
    commands = {"grpc": call_grpc, **{"torch": torch_commands, "jax": jax_commands}[sys.argv[1]]()}
    for line in sys.stdin:
        name, *arguments = line.split()
        print("done", commands[name](*arguments), flush=True)


main()
