"""Writes a job as the XSpace of XLA's profiler, with one program that holds all its collectives."""

from harness.profiled_job import EPOCH_NS
from harness.wire import field, varint

F32 = 11
# Stands for the bits of a number from 14 up, which differ in each copy of a repeated job.
COPY = b"\xfe\xfd\x0c"


def packed(number, values):
    return field(number, b"".join(map(varint, values)))


def wide_varint(value, size):
    return bytes(value >> 7 * index & 127 | (128 if index < size - 1 else 0) for index in range(size))


def listed_groups(groups):
    return field(87, b"".join(field(1, packed(1, group)) for group in groups))


def iota_groups(count, size, dimensions, order):
    return field(92, field(1, count) + field(2, size) + packed(3, dimensions) + packed(4, order))


def mesh_groups(sizes, *axes, ids=b""):
    """An axis is an index, or an index with the sizes before and of a factor."""
    mesh = b"".join(field(1, field(2, size)) for size in sizes) + ids
    parts = [
        field(1, a) if isinstance(a, int) else field(1, a[0]) + field(2, field(1, a[1]) + field(2, a[2])) for a in axes
    ]
    return field(93, field(1, mesh) + b"".join(field(2, part) for part in parts))


def permutation(pairs):
    return b"".join(field(52, field(1, source) + field(2, target)) for source, target in pairs)


def program(collectives, devices):
    """`collectives` has the opcode, the operand's bytes and the groups of each instruction, by name."""
    computations, entry = b"", b""
    for index, (name, (opcode, size, groups)) in enumerate(collectives.items()):
        operand = field(2, b"parameter") + field(3, field(2, F32) + packed(3, [size // 4])) + field(35, 7 << 32 | index)
        body = field(2, opcode.encode()) + packed(36, [index]) + field(26, index + 1) + field(71, 1) + groups
        if opcode.endswith("-start"):
            entry += field(2, operand) + field(2, field(1, name.encode()) + body + field(35, 1000 + index))
        else:
            computations += field(3, field(2, operand) + field(2, body + field(35, 1000)) + field(5, index))
            entry += field(
                2, field(1, name.encode()) + field(2, b"async-start") + field(35, 1000 + index) + packed(38, [index])
            )
    assignment = field(1, 1) + field(2, len(devices)) + b"".join(field(3, packed(1, [each])) for each in devices)
    return field(1, computations + field(3, entry + field(5, 999)) + (field(15, assignment) if devices else b""))


class Plane:
    def __init__(self, name):
        self.head, self.lines, self._tail, self._ids = field(2, name.encode()), {}, [], {}

    def _id(self, table, name):
        if (table, name) not in self._ids:
            number = self._ids[table, name] = len(self._ids) + 1
            self._tail.append(field(table, field(1, number) + field(2, field(1, number) + field(2, name.encode()))))
        return self._ids[table, name]

    def stat(self, name, value):
        if name in ("correlation_id", "step_num"):
            assert value < 1 << 14
            encoded = b"\x18" + wide_varint(value, 3)[:2] + COPY
        else:
            encoded = (
                field(7, self._id(5, value))
                if isinstance(value, str)
                else field(4 if isinstance(value, int) else 6, value)
            )
        return field(1, self._id(5, name)) + encoded

    def add(self, data):
        self._tail.append(data)

    def event(self, line, name, start_ns, end_ns, /, **stats):
        event = field(1, self._id(4, name)) + field(2, 1000 * start_ns) + field(3, 1000 * (end_ns - start_ns))
        event += b"".join(field(4, self.stat(*each)) for each in stats.items())
        self.lines.setdefault(line, []).append(field(4, event))

    def write(self, file, copies=1, period_ns=0):
        lines = [
            (field(1, number) + field(2, name.encode()), b"".join(events))
            for (number, name), events in self.lines.items()
        ]

        def copy_of_lines(copy):
            time = b"\x18" + wide_varint(copy * period_ns, 9)
            return b"".join(
                field(3, head + time + events.replace(COPY, wide_varint(copy, 3))) for head, events in lines
            )

        tail = b"".join(self._tail)
        file.write(b"\x0a" + varint(len(self.head) + copies * len(copy_of_lines(0)) + len(tail)) + self.head)
        file.writelines(map(copy_of_lines, range(copies)))
        file.write(tail)


def planes_of(ranks, hlo_proto, instruction_of, global_ids=True):
    """One process, with a GPU for each rank and one that it does not use. `instruction_of` names a call's."""
    metadata, host, environment = Plane("/host:metadata"), Plane("/host:CPU"), Plane("Task Environment")
    named = field(1, 3) + field(2, b"jit_step(12)") + field(5, metadata.stat("Hlo Proto", hlo_proto))
    metadata.add(field(4, field(1, 3) + field(2, named)))
    environment.add(field(6, environment.stat("profile_start_time", EPOCH_NS)))
    gpus = [Plane(f"/device:GPU:{ordinal}") for ordinal in range(len(ranks) + 1)]
    for number, times in enumerate(ranks[0].steps):
        host.event((1, "python"), "train", *times, _r=1, step_num=number)
    for ordinal, (rank, gpu) in enumerate(zip(ranks, gpus)):
        thread = (100 + ordinal, "py_xla_execute")
        if global_ids:
            host.event(thread, "Execute", 10, 20, global_device_id=rank.rank)
        for number, kernel in enumerate(rank.kernels):
            correlation = 1 + number * len(ranks) + ordinal
            times = (kernel.launch_ns, kernel.launch_ns + 5)
            host.event(thread, "cuLaunchKernel", *times, device_id=ordinal, correlation_id=correlation)
            stats = dict(correlation_id=correlation, kernel_details="regs:32 grid:4,2,1 block:128,1,1", program_id=12)
            stats.update(hlo_op=instruction_of(kernel.calls[0]) if kernel.calls else kernel.name, hlo_module="jit_step")
            stats.update(tf_op="XlaModule:", name=f"jit(step)/{kernel.name}", context_id=b"$$1", scope_range_id=number)
            stats.update(
                theoretical_occupancy_pct=bytes(7), occupancy_min_grid_size=264, occupancy_suggested_block_size=256
            )
            stream = 20 if kernel.calls else 7
            gpu.event((stream, f"Stream #{stream}(Compute)"), kernel.name, kernel.start_ns, kernel.end_ns, **stats)
    return [metadata, *gpus, host, environment]


def planes_of_mesh(ranks, dp=2, tp=2, **options):
    """For a part of profiled_job.simulated_job."""
    collectives = {
        "tp": ("all-reduce-start", 1 << 20, mesh_groups([dp, tp], 1)),
        "dp": ("all-reduce", 4 << 20, iota_groups(tp, dp, [dp, tp], [1, 0])),
    }
    hlo_proto = program(collectives, range(dp * tp))
    return planes_of(ranks, hlo_proto, lambda call: "tp" if call.size == 1 << 20 else "dp", **options)


def write(path, planes, warning=b"", copies=1, period_ns=0):
    with open(path, "wb") as file:
        for plane in planes:
            plane.write(file, copies, period_ns)
        file.write((field(3, warning) if warning else b"") + field(4, path.name.split(".")[0].encode()))
    return path
