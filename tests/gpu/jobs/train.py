"""A seeded PyTorch training job in any layout. It knows nothing of ndtrace.

Run it under torchrun with pp * dp * tp ranks (tp varies fastest), or by itself for one GPU and no NCCL.
Rank 0 prints each step's loss. Steps count from 0.

Files in the --control folder:
  progress.RANK  grows by a byte when the rank finishes a step
  stop           once it exists, all ranks end after the same step
  fault          "KIND RANK" plants a fault, as the flags do, from the step at which it is read; empty, it ends one
  replay         while it exists, each step replays the CUDA graph of --graph
  resume.STEP    lets the job go on from a step named in --pause-at
"""

import argparse
import contextlib
import itertools
import os
import signal
import tempfile
import time
from pathlib import Path

import ranks
import schedules
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for axis in ("pp", "dp", "tp"):
        parser.add_argument(f"--{axis}", type=int, default=1)
    parser.add_argument("--data-parallel", choices=["fsdp", "ddp"], default="fsdp")
    parser.add_argument("--schedule", choices=schedules.CLASSES, default="1f1b")
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--steps", type=int, help="default: until the stop file exists")
    parser.add_argument("--layers", type=int, default=2, help="in each stage")
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128, help="in each microbatch")
    parser.add_argument("--nvtx", action="store_true", help="name steps and phases with NVTX ranges")
    parser.add_argument("--deterministic", action="store_true", help="needs CUBLAS_WORKSPACE_CONFIG=:4096:8")
    parser.add_argument("--item", action="store_true", help="wait for the loss in a stream's sync, not in a copy")
    parser.add_argument("--synchronize", action="store_true", help="wait for the whole GPU after each step")
    parser.add_argument("--graph", action="store_true", help="capture a CUDA graph before the first step")
    parser.add_argument("--evaluate-every", type=int, help="in steps; not in a pipeline")
    parser.add_argument("--checkpoint-every", type=int, help="in steps; rank 0 writes it, and no barrier follows")
    parser.add_argument("--control", type=Path)
    parser.add_argument("--pause-at", type=lambda text: {int(step) for step in text.split(",")}, default=set())
    parser.add_argument("--fault", choices="slow-gpu slow-host sleep stuck-gpu sigstop sigkill skip-collective".split())
    parser.add_argument("--fault-rank", type=int, default=0)
    parser.add_argument("--fault-step", type=int, default=0, help="the slow faults last from this step on")
    parser.add_argument(
        "--fault-ms", type=float, default=5, help="for each layer's forward pass, or the one sleep or spin"
    )
    args = parser.parse_args()
    if args.data_parallel == "ddp" and args.dp > 1 and args.tp > 1:
        parser.error("PyTorch's DDP does not combine with tensor parallelism; use --data-parallel fsdp")
    if args.control is None and (args.steps is None or args.pause_at):
        parser.error("give --control, or else --steps and no --pause-at")
    return args


class Fault:
    CYCLES_PER_MS = 1_900_000  # At an H100's clock rate.

    def __init__(self, args, rank):
        self._kind = args.fault if rank == args.fault_rank else None
        self._first_step, self._ms = args.fault_step, args.fault_ms
        self._step = -1
        self._rank, self._file = rank, args.control and args.control / "fault"

    def _now(self, kind):
        return self._kind == kind and self._step == self._first_step

    def begin_step(self, step):
        self._step = step
        if self._file and self._file.exists():
            kind, _, rank = self._file.read_text().partition(" ")
            planted = kind if rank == str(self._rank) else None
            if planted != self._kind:
                self._kind, self._first_step = planted, step
        if self._now("sleep"):
            time.sleep(self._ms / 1000)
        elif self._now("stuck-gpu"):
            torch.cuda._sleep(int(self._ms * self.CYCLES_PER_MS))
        elif self._now("sigstop"):
            os.kill(os.getpid(), signal.SIGSTOP)
        elif self._now("sigkill"):
            os.kill(os.getpid(), signal.SIGKILL)

    def slow_down(self):
        if self._kind == "slow-gpu" and self._step >= self._first_step:
            torch.cuda._sleep(int(self._ms * self.CYCLES_PER_MS))
        elif self._kind == "slow-host" and self._step >= self._first_step:
            time.sleep(self._ms / 1000)

    def skips_collective(self):
        return self._now("skip-collective")


class Layer(nn.Module):
    def __init__(self, hidden, fault):
        super().__init__()
        self.up = nn.Linear(hidden, 4 * hidden, bias=False)
        self.down = nn.Linear(4 * hidden, hidden, bias=False)
        self.fault = fault

    def forward(self, x):
        self.fault.slow_down()
        return x + self.down(functional.gelu(self.up(x)))


class Stage(nn.Module):
    """The last stage returns the loss."""

    def __init__(self, args, fault, is_last):
        super().__init__()
        self.layers = nn.Sequential(*(Layer(args.hidden, fault) for _ in range(args.layers)))
        self.is_last = is_last

    def forward(self, x):
        x = self.layers(x)
        return x.square().mean() if self.is_last else x


def build_stage(args, fault, index, count, mesh, device):
    torch.manual_seed(index)
    with device:
        model = Stage(args, fault, is_last=index == count - 1)
    if args.tp > 1:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        for layer in model.layers:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(layer, mesh["tp"], plan, src_data_rank=None)
    if args.dp > 1 and args.data_parallel == "ddp":
        return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    if args.dp > 1:
        from torch.distributed.fsdp import fully_shard

        for module in [*model.layers, model]:
            fully_shard(module, mesh=mesh["dp"], reshard_after_forward=args.pp == 1)
    return model


def accumulation(args, model, batch, named):
    """Returns a function that runs one step's forward and backward passes and returns their losses."""

    def passes():
        losses = []
        for index, microbatch in enumerate(batch.chunk(args.microbatches), start=1):
            defer = hasattr(model, "no_sync") and index < args.microbatches
            with model.no_sync() if defer else contextlib.nullcontext():
                with named("forward"):
                    loss = model(microbatch)
                with named("backward"):
                    loss.backward()
            losses.append(loss)
        return losses

    return passes


def pipeline(args, models, count, mesh, batch, named):
    """Like accumulation(), for the stages in `models`, which maps their indices to them."""
    from torch.distributed import pipelining

    class NamedStage(pipelining.PipelineStage):
        def forward_one_chunk(self, *arguments, **keywords):
            with named("forward"):
                return super().forward_one_chunk(*arguments, **keywords)

        def backward_one_chunk(self, *arguments, **keywords):
            with named("backward"):
                return super().backward_one_chunk(*arguments, **keywords)

    group = mesh.get_group("pp")
    stages = [NamedStage(model, index, count, batch.device, group=group) for index, model in models.items()]
    schedule = schedules.build(args.schedule, stages, args.microbatches, lambda loss, _target: loss)

    def passes():
        inputs = [batch] if 0 in models else []
        losses = []
        outputs = {"target": batch, "losses": losses} if count - 1 in models else {}
        schedule.step(*inputs, **outputs, return_outputs=False)
        return losses

    return passes


def evaluate(args, model, batch):
    with torch.no_grad():
        total = sum(model(microbatch) for microbatch in 3 * batch.chunk(args.microbatches))
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.item()


def write_checkpoint(models, optimizer):
    with tempfile.TemporaryFile() as file:
        torch.save([optimizer.state_dict(), *(model.state_dict() for model in models.values())], file)
        os.fsync(file.fileno())


def capture_graph(tensor):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(20):
            tensor.add_(1)
    return graph


def train(args, rank, device):
    def named(name):
        return torch.cuda.nvtx.range(name) if args.nvtx else contextlib.nullcontext()

    mesh = None
    if dist.is_initialized():
        shape = (args.pp, args.dp, args.tp)
        mesh = dist.device_mesh.init_device_mesh(device.type, shape, mesh_dim_names=("pp", "dp", "tp"))
        ranks.barrier()
    position, replica = divmod(rank // args.tp, args.dp)
    count, own = schedules.stages(args.schedule, args.pp, position)
    fault = Fault(args, rank)
    models = {index: build_stage(args, fault, index, count, mesh, device) for index in own}
    optimizer = torch.optim.Adam([p for model in models.values() for p in model.parameters()], lr=1e-4)
    torch.manual_seed(1000 + replica)
    batch = torch.randn(args.microbatches * args.tokens, args.hidden, device=device)
    if args.pp > 1:
        passes = pipeline(args, models, count, mesh, batch, named)
    else:
        passes = accumulation(args, models[0], batch, named)
    replayed = torch.zeros(1024, device=device) if args.graph else None
    graph = capture_graph(replayed) if args.graph else None

    for step in itertools.islice(itertools.count(), args.steps):
        while step in args.pause_at and not (args.control / f"resume.{step}").exists():
            time.sleep(0.01)
        fault.begin_step(step)
        if graph and (args.control / "replay").exists():
            graph.replay()
        with named("step"):
            losses = passes()
            with named("optimizer"):
                optimizer.step()
                optimizer.zero_grad()
            # The stop request travels with the loss, so that all ranks see it in the same step.
            totals = torch.zeros(2, device=device)
            totals[1].fill_(float(args.control is not None and (args.control / "stop").exists()))
            if losses:
                totals[0].add_(torch.stack(losses).detach().mean())
            if mesh is not None and not fault.skips_collective():
                dist.all_reduce(totals)
            loss, stop = (totals[0].item(), totals[1].item()) if args.item else totals.tolist()
        if args.synchronize:
            ranks.synchronize()
        if rank == 0:
            print(f"step {step} loss {loss / (args.dp * args.tp)!r}", flush=True)
        if args.evaluate_every and (step + 1) % args.evaluate_every == 0:
            evaluate(args, models[0], batch)
        if args.checkpoint_every and (step + 1) % args.checkpoint_every == 0 and rank == 0:
            write_checkpoint(models, optimizer)
        if args.control:
            with (args.control / f"progress.{rank}").open("a") as progress:
                progress.write(".")
        if stop:
            break


if __name__ == "__main__":
    arguments = parse_arguments()
    if arguments.deterministic:
        torch.use_deterministic_algorithms(True)
    train(arguments, *ranks.join())
    ranks.leave()
