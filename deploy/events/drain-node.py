#!/usr/bin/env python3
"""For ndtraced --on-event: keeps new jobs off a culprit's host. Without --apply it only prints what it would run.

    on-event = "/usr/share/ndtrace/events/drain-node.py scontrol"
    on-event = "/usr/share/ndtrace/events/drain-node.py kubectl --apply"
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from typing import Any, Dict, List

# A job's own bug can cause other Xids, such as 13, 31 and 43.
XIDS_OF_FAILING_HARDWARE = {48, 64, 74, 79, 95, 119, 120}


def is_hardware_failure(event: Dict[str, Any]) -> bool:
    return event["kind"] == "hardware" and (
        event["cause"] == "gpu_lost" or event.get("xid") in XIDS_OF_FAILING_HARDWARE
    )


def command_for(tool: str, host: str, event: Dict[str, Any]) -> List[str]:
    if tool == "kubectl":
        return ["kubectl", "cordon", host]
    reason = f"ndtrace: {event['kind']} at {event['time']}"
    return ["scontrol", "update", f"NodeName={host.partition('.')[0]}", "State=DRAIN", f"Reason={reason}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tool", choices=["scontrol", "kubectl"])
    parser.add_argument("--apply", action="store_true", help="run the command")
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        choices=["hardware", "stall", "finding", "straggler"],
        help="drain for every event of this kind, not just for a failing GPU; any user's job can cause one",
    )
    options = parser.parse_args()
    event = json.load(sys.stdin.buffer)
    if event["kind"] not in options.also and not is_hardware_failure(event):
        return
    hosts = {culprit["host"] for culprit in event["culprits"]}
    if len(hosts) != 1 or None in hosts or event.get("omitted_culprits"):
        print(f"drain-node: the {event['kind']} does not point to one host, so none is drained")
        return
    (host,) = hosts
    # To scontrol, ALL and a list in brackets are many nodes.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", host) or host.partition(".")[0].upper() == "ALL":
        sys.exit(f"drain-node: {host!r} is not the name of one node")
    command = command_for(options.tool, host, event)
    print("drain-node:", "running" if options.apply else "would run", *map(shlex.quote, command), flush=True)
    if options.apply:
        try:
            sys.exit(subprocess.call(command))
        except OSError as error:
            sys.exit(f"drain-node: {error}")


if __name__ == "__main__":
    main()
