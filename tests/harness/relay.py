"""A bad link for UDP, for kernels without netem. It runs in a test's own network namespace.

Usage: relay.py HOSTS OUT_MS BACK_MS JITTER_MS LOSS

It makes a tunnel device for each host, tun1 for the address that ends in 1 and so on, and passes packets between them.
Packets towards a higher address take OUT_MS and the others BACK_MS. Other protocols pass at once.
"""

import fcntl
import heapq
import os
import random
import select
import socket
import struct
import sys
import time

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000


def open_tunnel(name):
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return tunnel


def relay(hosts, out_ms, back_ms, jitter_ms, loss):
    tunnels = {host: open_tunnel(f"tun{host}") for host in range(1, int(hosts) + 1)}
    print("ready", flush=True)
    chance, held = random.Random(1), []
    while True:
        timeout_s = max(0, held[0][0] - time.monotonic()) if held else None
        for tunnel in select.select(tunnels.values(), [], [], timeout_s)[0]:
            packet = os.read(tunnel, 65536)
            version, protocol, source, target = packet[0] >> 4, packet[9], packet[15], packet[19]
            udp = protocol == socket.IPPROTO_UDP
            if version != 4 or target not in tunnels or (udp and chance.random() < loss):
                continue
            delay_ms = (out_ms if target > source else back_ms) + chance.uniform(0, jitter_ms) if udp else 0
            heapq.heappush(held, (time.monotonic() + delay_ms / 1000, target, packet))
        while held and held[0][0] <= time.monotonic():
            _, target, packet = heapq.heappop(held)
            os.write(tunnels[target], packet)


if __name__ == "__main__":
    relay(*map(float, sys.argv[1:]))
