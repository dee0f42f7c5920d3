"""The schedules of torch.distributed.pipelining, and the stages that each gives to a rank."""

CLASSES = {
    "1f1b": "Schedule1F1B",
    "gpipe": "ScheduleGPipe",
    "interleaved": "ScheduleInterleaved1F1B",
    "looped-bfs": "ScheduleLoopedBFS",
    "interleaved-zero-bubble": "ScheduleInterleavedZeroBubble",
    "zbv": "ScheduleZBVZeroBubble",
    "dualpipe-v": "ScheduleDualPipeV",
}


def stages(name, pp, position):
    """Returns how many stages there are, and the indices of those at this position of the pipeline."""
    if pp == 1 or name in ("1f1b", "gpipe"):
        return pp, [position]
    return 2 * pp, [position, 2 * pp - 1 - position if name in ("zbv", "dualpipe-v") else pp + position]


def build(name, own_stages, microbatches, loss_fn):
    from torch.distributed.pipelining import schedules

    own = own_stages if len(own_stages) > 1 else own_stages[0]
    return getattr(schedules, CLASSES[name])(own, microbatches, loss_fn=loss_fn)
