"""Queries a trace with Perfetto's own trace processor. Field numbers are those of its trace_processor.proto."""

import os
import struct
import subprocess
from pathlib import Path

from harness.processes import TIMEOUT_S
from harness.product import ROOT

APPEND, FINALIZE, QUERY = 1, 2, 3
CHUNK = 16 << 20  # The engine refuses very long messages.
NULL, INTEGER, REAL, TEXT = 1, 2, 3, 4


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, value):
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _read_varint(data, at):
    number = shift = 0
    while data[at] & 128:
        number, shift, at = number | (data[at] & 127) << shift, shift + 7, at + 1
    return number | data[at] << shift, at + 1


def _values(message, number):
    at = 0
    while at < len(message):
        key, at = _read_varint(message, at)
        value, at = _read_varint(message, at)
        if key & 7 == 2:
            value, at = message[at : at + value], at + value
        if key >> 3 == number:
            yield value


def _integers(packed):
    at = 0
    while at < len(packed):
        number, at = _read_varint(packed, at)
        yield number - (number >> 63 << 64)


def _cells(batch):
    kinds, integers, reals, texts = (b"".join(_values(batch, number)) for number in (1, 2, 3, 5))
    columns = {
        INTEGER: _integers(integers),
        REAL: (real for (real,) in struct.iter_unpack("<d", reals)),
        TEXT: (text.decode() for text in texts.split(b"\0")),
    }
    return [None if kind == NULL else next(columns[kind]) for kind in kinds]


def ui_folder():
    """Where Perfetto's UI and its trace processor are."""
    deps = Path(os.environ.get("NDTRACE_DEPS", ROOT / ".deps"))
    engine = next(deps.glob("perfetto/**/trace_processor.wasm"), None)
    assert engine, f"Perfetto is not in {deps}; tests/run.sh installs it"
    return engine.parent


def query(trace, *statements):
    """Returns each statement's rows as tuples. Fails if the trace processor found anything wrong with the trace."""
    problems = "select name, value from stats where severity in ('error', 'data_loss') and value > 0"
    data = Path(trace).read_bytes()
    requests = [_field(2, APPEND) + _field(101, data[at : at + CHUNK]) for at in range(0, len(data), CHUNK)]
    requests.append(_field(2, FINALIZE))
    requests += [_field(2, QUERY) + _field(103, _field(1, sql.encode())) for sql in (problems, *statements)]
    stream = b"".join(_field(1, _field(1, number) + request) for number, request in enumerate(requests))
    # Optimising the whole engine would take longer than the queries do.
    command = ["node", "--liftoff-only", Path(__file__).with_name("trace_processor.js"), ui_folder()]
    node = subprocess.run(command, input=stream, capture_output=True, timeout=TIMEOUT_S)
    assert node.returncode == 0, node.stderr.decode()[-2000:]

    tables, cells, width = [], [], 0
    for reply in _values(node.stdout, 1):
        for result in (*_values(reply, 201), *_values(reply, 203)):
            assert not any(_values(result, 2)), list(_values(result, 2))
        for result in _values(reply, 203):
            width = len(list(_values(result, 1))) or width
            for batch in _values(result, 3):
                cells += _cells(batch)
                if any(_values(batch, 6)):
                    tables.append([tuple(cells[i : i + width]) for i in range(0, len(cells), width)])
                    cells = []
    assert tables[0] == [], f"the trace processor reports {tables[0]}"
    return tables[1:]
