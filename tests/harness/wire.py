"""Just enough of protobuf and of gRPC over HTTP/2 to say to the daemon what no real agent or CLI would."""

import socket
import struct

from harness.processes import TIMEOUT_S

DATA, HEADERS, RESET, SETTINGS, PING, GO_AWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
INITIAL_WINDOW_SETTING = 4
FIRST_WINDOW, FRAME_BYTES = 65_535, 16_384
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def batch_with_meta(meta):
    return field(4, field(1, meta))


def hello(instance, job):
    return batch_with_meta(field(1, b"\x09" + struct.pack("<Q", instance) + field(2, job)))


def connect(path):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(path))
    connection.settimeout(TIMEOUT_S)
    return connection


class Call:
    """One call on a connection of its own. ConnectionError tells that the daemon has ended it."""

    def __init__(self, connection, method):
        self._connection = connection
        self._input = connection.makefile("rb")
        self._windows = [FIRST_WINDOW, FIRST_WINDOW]  # Of the connection and of the stream.
        self._initial_window = FIRST_WINDOW
        headers = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "test"}
        headers.update({"te": "trailers", "content-type": "application/grpc"})
        block = b"".join(bytes([0, len(k), *k.encode(), len(v), *v.encode()]) for k, v in headers.items())
        connection.sendall(PREFACE)
        self._write(SETTINGS, 0, 0, b"")
        self._write(HEADERS, END_HEADERS, 1, block)

    def _write(self, kind, flags, stream, payload):
        self._connection.sendall(struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload)

    def _read(self):
        head = self._input.read(9)
        if len(head) < 9:
            raise ConnectionError
        word, flags, stream = struct.unpack(">IBI", head)
        kind, payload = word & 255, self._input.read(word >> 8)
        if kind in (RESET, GO_AWAY) or (kind == HEADERS and flags & END_STREAM):
            raise ConnectionError(payload)
        if kind == WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(payload, "big")
        elif kind in (SETTINGS, PING) and not flags & ACK:
            if kind == SETTINGS:
                window = dict(struct.iter_unpack(">HI", payload)).get(INITIAL_WINDOW_SETTING, self._initial_window)
                self._windows[1] += window - self._initial_window
                self._initial_window = window
            self._write(kind, ACK, 0, payload if kind == PING else b"")

    def send(self, message):
        rest = memoryview(struct.pack(">BI", 0, len(message)) + message)
        while rest:
            while (room := min(*self._windows, FRAME_BYTES, len(rest))) <= 0:
                self._read()
            self._write(DATA, 0, 1, rest[:room])
            self._windows = [window - room for window in self._windows]
            rest = rest[room:]

    def finish(self):
        """Waits for the call's end, and returns the last frame, which holds the daemon's words."""
        try:
            self._write(DATA, END_STREAM, 1, b"")
            while True:
                self._read()
        except ConnectionError as end:
            return str(end)
        finally:
            self._input.close()
            self._connection.close()
