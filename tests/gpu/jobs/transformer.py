"""Trains a small transformer in any layout, for as many steps as commands.py is told. It knows nothing of ndtrace.

Run one process for each of the pp * dp * tp ranks (tp varies fastest). Ranks that share a GPU talk over sockets, which
are slow, so the model has few parameters and computes in float32 unless told otherwise.
"""

import argparse
import contextlib
import itertools

import ranks
import schedules
import torch
import torch.distributed as dist
from commands import Commands, RandomTokens
from torch import nn
from torch.nn import functional

VOCABULARY = 512


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for axis in ("pp", "dp", "tp"):
        parser.add_argument(f"--{axis}", type=int, default=1)
    parser.add_argument("--data-parallel", choices=["fsdp", "ddp"], default="fsdp")
    parser.add_argument("--bucket-mib", type=int, default=8, help="DDP's")
    parser.add_argument("--schedule", choices=schedules.CLASSES, default="1f1b")
    parser.add_argument("--microbatches", type=int, default=1)
    parser.add_argument("--sequences", type=int, default=4, help="in each microbatch")
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4, help="in each stage")
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--expansion", type=int, default=4)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--workers", type=int, default=0, help="the loader's; with none, the training thread loads")
    parser.add_argument("--log-every", type=int, default=1, help="the host waits for the loss in these steps only")
    return parser.parse_args()


class Block(nn.Module):
    HEAD_SIZE = 64

    def __init__(self, hidden, expansion):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden, bias=False), nn.Linear(hidden, hidden, bias=False)
        self.up = nn.Linear(hidden, expansion * hidden, bias=False)
        self.down = nn.Linear(expansion * hidden, hidden, bias=False)

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, self.HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads.unbind(0), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Stage(nn.Module):
    def __init__(self, args, is_first, is_last):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, args.hidden) if is_first else nn.Identity()
        self.blocks = nn.Sequential(*(Block(args.hidden, args.expansion) for _ in range(args.layers)))
        self.head = nn.Linear(args.hidden, VOCABULARY, bias=False) if is_last else nn.Identity()

    def forward(self, x):
        return self.head(self.blocks(self.embedding(x)))


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def build_stage(args, index, count, mesh, device):
    torch.manual_seed(index)
    with device:
        model = Stage(args, index == 0, index == count - 1).to(getattr(torch, args.dtype))
    if args.tp > 1:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        for block in model.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tp"], plan, src_data_rank=None)
    if args.dp > 1 and args.data_parallel == "ddp":
        group = mesh.get_group("dp")
        return nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=args.bucket_mib)
    if args.dp > 1:
        from torch.distributed.fsdp import fully_shard

        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh["dp"], reshard_after_forward=args.pp == 1)
    return model


def accumulation(args, model, next_batch):
    """Returns a function that runs one step's forward and backward passes and returns their losses."""

    def passes():
        losses = []
        for index in range(1, args.microbatches + 1):
            tokens = next_batch()
            defer = hasattr(model, "no_sync") and index < args.microbatches
            with model.no_sync() if defer else contextlib.nullcontext():
                losses.append(cross_entropy(model(tokens), tokens))
                losses[-1].backward()
        return losses

    return passes


def pipeline(args, models, count, mesh, device, next_batch):
    """Like accumulation(), for the stages in `models`, which maps their indices to them."""
    from torch.distributed.pipelining import PipelineStage

    group = mesh.get_group("pp")
    stages = [PipelineStage(model, index, count, device, group=group) for index, model in models.items()]
    schedule = schedules.build(args.schedule, stages, args.microbatches, cross_entropy)

    def passes():
        tokens = next_batch() if 0 in models or count - 1 in models else None
        losses = []
        outputs = {"target": tokens, "losses": losses} if count - 1 in models else {}
        schedule.step(*[tokens] * (0 in models), **outputs, return_outputs=False)
        return losses

    return passes


def train(args, rank, device):
    commands = Commands()
    shape = (args.pp, args.dp, args.tp)
    mesh = dist.device_mesh.init_device_mesh(device.type, shape, mesh_dim_names=("pp", "dp", "tp"))
    ranks.barrier()
    count, own = schedules.stages(args.schedule, args.pp, rank // (args.dp * args.tp))
    models = {index: build_stage(args, index, count, mesh, device) for index in own}
    parameters = [parameter for model in models.values() for parameter in model.parameters()]
    # Under tensor parallelism the parameters lie on different meshes, which one foreach call cannot take.
    optimizer = torch.optim.AdamW(parameters, lr=1e-5, foreach=args.tp == 1)

    sequences_a_step = args.microbatches * args.sequences
    samples = RandomTokens(commands, sequences_a_step, args.length, VOCABULARY)
    size = sequences_a_step if args.pp > 1 else args.sequences
    batches = iter(torch.utils.data.DataLoader(samples, size, num_workers=args.workers, pin_memory=True))

    def next_batch():
        return next(batches)["input_ids"].to(device, non_blocking=True)

    if args.pp > 1:
        passes = pipeline(args, models, count, mesh, device, next_batch)
    else:
        passes = accumulation(args, models[0], next_batch)

    going = commands.wait()
    for step in itertools.takewhile(lambda _: going, itertools.count()):
        commands.begin_step()
        losses = passes()
        optimizer.step()
        optimizer.zero_grad()
        if step % args.log_every == 0:
            loss = torch.stack(losses).detach().float().mean() if losses else torch.zeros((), device=device)
            dist.all_reduce(loss)
            loss.item()
        going = commands.end_step()


if __name__ == "__main__":
    train(parse_arguments(), *ranks.join())
    ranks.leave()
