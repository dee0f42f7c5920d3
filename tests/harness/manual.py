"""The manual's pages, the commands in them, and the real inputs that those commands name."""

import os
import re
import subprocess
from pathlib import Path

from harness.product import CLI, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FRAMEWORKS, TRACES = (os.environ.get(f"NDTRACE_SAMPLE_{name}") for name in ("CAPTURES", "TRACES"))
INPUTS = {
    "capture": ROOT / "tests/captures/pytorch/pp2-fsdp2-pauses",
    "evidence": ROOT / "tests/captures/pytorch/ddp-hung-loader",
    "slow": ROOT / "tests/captures/pytorch/ddp-slow-loader",
    "dumps": ROOT / "tests/captures/flight-recorder/gloo-mismatch",
    "before": Path(FRAMEWORKS or "", "finetune-slow-loader"),
    "after": Path(FRAMEWORKS or "", "finetune-even"),
    "traces": Path(TRACES or "", "mesh-slow-gpu"),
}
# A command and what it prints.
SAMPLE = re.compile(r"```console\n\$ (.*)\n((?s:.*?))```")


def link_inputs(folder, but=None):
    for name in INPUTS.keys() - {but}:
        (folder / name).symlink_to(INPUTS[name].resolve())


def output_of(command, folder):
    env = {**os.environ, "PATH": f"{CLI.parent}:{os.environ['PATH']}"}
    return subprocess.run(
        ["bash", "-c", command], cwd=folder, env=env, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def with_fresh_samples(text, folder):
    """`folder` holds the inputs."""
    return SAMPLE.sub(lambda sample: f"```console\n$ {sample[1]}\n{output_of(sample[1], folder)}```", text)


def commands_in(text):
    """Those of ndtrace-cli that are whole, on a line of their own or in code marks."""
    return re.findall(r"^ {2,4}(ndtrace-cli .*)", text, re.MULTILINE) + re.findall(
        r"`(ndtrace-cli [a-z]+[^`A-Z]*)`", text
    )
