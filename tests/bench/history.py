"""Measures the history's size, and how long `history` and `health` take, after a simulated month of 1,000 jobs a day.

Usage: PYTHONPATH=tests /usr/bin/python3 tests/bench/history.py
"""

import contextlib
import tempfile
import time
from pathlib import Path

from harness.product import BUILD, Product

COMMANDS = ["history", "history --since=32d", "history --since=32d --job=train-10", "health", "health --since=32d"]


def main():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Product(Path(folder))) as product:
        product.state.mkdir()
        product.spawn([BUILD / "tests/bin/history-month", product.state]).succeed(timeout_s=600)
        product.daemon()
        (host,) = product.json("health", "--since=32d")["hosts"]
        print(f"{host['jobs']:,} jobs in {(product.state / 'history.db').stat().st_size / 2**20:.0f} MiB")
        for command in COMMANDS:
            times = []
            for _ in range(5):
                began = time.monotonic()
                product.cli(*command.split()).succeed()
                times.append(time.monotonic() - began)
            print(f"{command}: median {sorted(times)[2]:.2f} s, longest {max(times):.2f} s")


if __name__ == "__main__":
    main()
