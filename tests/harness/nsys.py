"""Writes a job as `nsys export --type=sqlite` of Nsight Systems 2026.1 would, with the columns that matter."""

import contextlib
import json
import sqlite3
import struct
import zlib

from harness.profiled_job import AUTOGRAD, EPOCH_NS, MAIN

ON_GPU = "start, end, deviceId, streamId, correlationId, globalPid"
TABLES = {
    "StringIds": "id INTEGER PRIMARY KEY, value",
    "TARGET_INFO_SESSION_START_TIME": "utcEpochNs",
    "TARGET_INFO_SYSTEM_ENV": "name, value",
    "META_DATA_CAPTURE": "name, value",
    "ThreadNames": "nameId, globalTid",
    "CUPTI_ACTIVITY_KIND_KERNEL": f"{ON_GPU}, demangledName, gridX, gridY, gridZ, graphNodeId, otherColumns",
    "CUPTI_ACTIVITY_KIND_MEMCPY": f"{ON_GPU}, bytes, copyKind",
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": ON_GPU,
    "CUPTI_ACTIVITY_KIND_RUNTIME": "start, end, globalTid, correlationId, nameId",
    "NVTX_EVENTS": "start, end, eventType, text, globalTid, textId, domainId, jsonText, binaryData",
    "NVTX_PAYLOAD_SCHEMA_ENTRIES": "domainId, schemaId, name, offset",
}
PUSH_POP, NCCL_DOMAIN, FIRST_SCHEMA = 59, 1, 1 << 24
COMMUNICATOR, SIZE = "NCCL communicator ID", "Message size [bytes]"
CODES = {COMMUNICATOR: "Q", SIZE: "Q"}


def global_id(pid, thread=0):
    return 1 << 48 | pid << 24 | thread


def hash_of(group):
    return 0xF << 60 | zlib.crc32(repr(group).encode())


class Export:
    """`payloads` is blobs, json, old (as before NCCL 2.26) or none. With `nvtx` false, NCCL has no ranges."""

    def __init__(self, path, host="node0", variables=None, payloads="blobs", nvtx=True):
        self.database = sqlite3.connect(path)
        self.database.execute("PRAGMA synchronous = OFF")
        self._strings, self._schemas, self._payloads, self._nvtx = {}, {}, payloads, nvtx
        for table, columns in TABLES.items():
            self.database.execute(f"CREATE TABLE {table} ({columns})")
        self.insert("TARGET_INFO_SESSION_START_TIME", EPOCH_NS)
        self.insert("TARGET_INFO_SYSTEM_ENV", "Hostname", host)
        for name, value in (variables or {}).items():
            self.insert("META_DATA_CAPTURE", "PROCESS_0:ENVIRONMENT_VARIABLE", f'{name}="{value}"')

    def insert(self, table, *values):
        self.database.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", values)

    def string(self, text):
        if text not in self._strings:
            self._strings[text] = len(self._strings)
            self.insert("StringIds", self._strings[text], text)
        return self._strings[text]

    def range(self, name, begin_ns, end_ns, thread):
        self.insert("NVTX_EVENTS", begin_ns, end_ns, PUSH_POP, name, thread, None, 0, None, None)

    def _blob(self, fields):
        layout = "<" + "".join(CODES.get(name, "i") for name in fields)
        if tuple(fields) not in self._schemas:
            schema = self._schemas[tuple(fields)] = FIRST_SCHEMA + len(self._schemas)
            for index, name in enumerate(fields):
                offset = struct.calcsize(layout[: index + 1]) or None
                self.insert("NVTX_PAYLOAD_SCHEMA_ENTRIES", NCCL_DOMAIN, schema, name, offset)
        header = struct.pack("<4Q", NCCL_DOMAIN, self._schemas[tuple(fields)], struct.calcsize(layout), 32)
        return header + struct.pack(layout, *fields.values())

    def nccl_range(self, name, begin_ns, end_ns, thread, fields=None):
        if fields and self._payloads == "old":
            del fields[COMMUNICATOR]
        text = json.dumps(fields) if fields and self._payloads == "json" else None
        blob = self._blob(fields) if fields and self._payloads in ("blobs", "old") else None
        if self._nvtx:
            self.insert(
                "NVTX_EVENTS", begin_ns, end_ns, PUSH_POP, None, thread, self.string(name), NCCL_DOMAIN, text, blob
            )

    def make_communicator(self, rank, group, pid, device=0):
        fields = {COMMUNICATOR: hash_of(group), "No. of ranks": len(group), "Rank": group.index(rank)}
        self.nccl_range("ncclCommInitRankConfig", 10, 20, global_id(pid, pid), fields | {"CUDA device": device})

    def _calls(self, kernel, thread):
        """A collective launches its own kernel. Sends and receives are in two groups, one within the other."""
        grouped, time_ns = kernel.calls[0].function in ("Send", "Recv") or len(kernel.calls) > 1, kernel.launch_ns
        for index, call in enumerate(kernel.calls):
            fields = {COMMUNICATOR: hash_of(call.group), SIZE: call.size} | (
                {"Peer rank": call.peer} if grouped else {}
            )
            begin_ns, end_ns = (
                (time_ns - 100 + 2 * index, time_ns - 99 + 2 * index) if grouped else (time_ns - 9, time_ns + 9)
            )
            self.nccl_range("nccl" + call.function, begin_ns, end_ns, thread, fields)
        for name, begin_ns, end_ns in [("Start", -120, -119), ("Start", -110, -109), ("End", -20, -19), ("End", -9, 9)]:
            if grouped:
                self.nccl_range("ncclGroup" + name, time_ns + begin_ns, time_ns + end_ns, thread)

    def add_rank(self, rank, pid, device=0):
        threads = {MAIN: global_id(pid, pid + 1000 * device), AUTOGRAD: global_id(pid, pid + 1000 * device + 500)}
        for name in ("pt_autograd_0", "python"):
            self.insert("ThreadNames", self.string(name), threads[AUTOGRAD])
        for number, (begin_ns, end_ns) in enumerate(rank.steps):
            self.range(f"step {number}", begin_ns, end_ns, threads[MAIN])
        for number, kernel in enumerate(rank.kernels):
            thread, correlation = threads[kernel.thread], 1 + 8 * number + device
            place = (kernel.start_ns, kernel.end_ns, device, 20 if kernel.calls else 7, correlation, global_id(pid))
            self.insert("CUPTI_ACTIVITY_KIND_KERNEL", *place, self.string(kernel.name), 4, 2, 1, None, bytes(40))
            for name, number in [("cudaLaunchKernel_v7000", correlation), ("cudaEventRecord_v3020", 0)]:
                times = (kernel.launch_ns, kernel.launch_ns + 5)
                self.insert("CUPTI_ACTIVITY_KIND_RUNTIME", *times, thread, number, self.string(name))
            if kernel.calls:
                self._calls(kernel, thread)

    def repeat(self, copies, period_ns, correlations):
        """Makes the job `copies` times as long."""
        for table in ("CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME", "NVTX_EVENTS"):
            (rows,) = self.database.execute(f"SELECT count(*) FROM {table}").fetchone()
            for copy in range(1, copies):
                shifts = {"start": copy * period_ns, "end": copy * period_ns, "correlationId": copy * correlations}
                columns = [f"{name} + {shifts[name]}" if name in shifts else name for name in TABLES[table].split(", ")]
                self.database.execute(
                    f"INSERT INTO {table} SELECT {', '.join(columns)} FROM {table} WHERE rowid <= {rows}"
                )


@contextlib.contextmanager
def export(path, **options):
    written = Export(path, **options)
    yield written
    written.database.commit()
    written.database.close()
