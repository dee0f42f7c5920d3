#!/usr/bin/env python3
"""For ndtraced --on-event: posts each event to an incoming webhook that takes {"text": ...}, as Slack's does.

    on-event = "/usr/share/ndtrace/events/notify-chat.py /etc/ndtrace/webhook-url"
"""

import argparse
import json
import sys
import urllib.request
from pathlib import Path
from typing import Any, Dict


def describe(event: Dict[str, Any]) -> str:
    lines = [f"{event['kind']} at {event['time']}"]
    if event["job"] is not None:
        lines[0] += f" in job {event['job']} of uid {event['uid']}"
    for culprit in event["culprits"]:
        rank = "" if culprit["rank"] is None else f"rank {culprit['rank']} on "
        lines.append(f"{'suspect' if event['inferred'] else 'culprit'}: {rank}{culprit['host'] or 'an unknown host'}")
    return "\n".join([*lines, event["summary"]])


def as_code_block(text: str) -> str:
    """Users name their jobs, and a name must not become a link or call a whole channel."""
    for special, plain in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("`", "'")):
        text = text.replace(special, plain)
    return f"```\n{text}\n```"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url_file", type=Path, help="holds the webhook's URL, which is too secret for a command line")
    url_file = parser.parse_args().url_file
    body = json.dumps({"text": as_code_block(describe(json.load(sys.stdin.buffer)))}).encode()
    try:
        request = urllib.request.Request(url_file.read_text().strip(), body, {"Content-Type": "application/json"})
        urllib.request.urlopen(request, timeout=20).close()
    except OSError as error:
        sys.exit(f"notify-chat: {error}")


if __name__ == "__main__":
    main()
