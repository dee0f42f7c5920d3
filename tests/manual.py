#!/usr/bin/python3
"""Remakes the manual's sample outputs and pictures from real captures, with the binaries in NDTRACE_BUILD."""

import argparse
import shlex
import tempfile
from pathlib import Path

from harness.manual import FRAMEWORKS, PAGES, link_inputs, output_of, with_fresh_samples
from harness.product import ROOT

PICTURES = """set -e
ndtrace-cli report capture --html report.html
{root}/tests/report_picture.py report.html {root}/docs/images/report.png --hide heat steps breakdown quality
ndtrace-cli export {root}/tests/captures/pytorch/interleaved-zero-bubble-pp2 --view pp --steps 5 -o pp.pftrace
{root}/tests/screenshot.py pp.pftrace {root}/docs/images/pp-view.png --expand 'Along|rank 0' --size 1600 640
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-pictures", action="store_true")
    options = parser.parse_args()
    if not FRAMEWORKS:
        parser.error("NDTRACE_SAMPLE_CAPTURES must name the folder of real frameworks' captures")
    with tempfile.TemporaryDirectory() as scratch:
        link_inputs(Path(scratch))
        for page in PAGES:
            page.write_text(with_fresh_samples(page.read_text(), scratch))
        if not options.no_pictures:
            output_of(PICTURES.format(root=shlex.quote(str(ROOT))), scratch)


if __name__ == "__main__":
    main()
