#!/usr/bin/python3
"""Saves a picture of a page from `ndtrace-cli report --html`, and prints what opening it cost.

tests/manual.py makes docs/images/report.png with it.
"""

import argparse
from pathlib import Path

from harness.chromium import Chromium

FOLLOW_THE_FINDING = """document.querySelector("a.go")?.click();
document.querySelector("main").style.paddingBottom = `${document.getElementById("selection").offsetHeight}px`;
scrollTo(0, 0)"""
SECTIONS = ["verdict", "quality", "heat", "steps", "breakdown", "timeline"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--hide", nargs="+", default=[], choices=SECTIONS, help="sections to leave out")
    parser.add_argument("--scheme", default="light", choices=["light", "dark"])
    parser.add_argument("--width", type=int, default=1200)
    options = parser.parse_args()
    if not options.page.is_file():
        parser.error(f"{options.page} is not a file")

    with Chromium() as browser:
        browser.open(options.page.resolve().as_uri(), options.width, scale=1.5)
        browser.call("Performance.enable")
        metrics = {each["name"]: each["value"] for each in browser.call("Performance.getMetrics")["metrics"]}
        print(f"{options.page.stat().st_size / 1e6:.1f} MB, opened in {metrics['ProcessTime']:.1f} s of CPU")
        browser.prefer(options.scheme)
        browser.evaluate(FOLLOW_THE_FINDING)
        browser.evaluate(f"for (const id of {options.hide}) document.getElementById(id).hidden = true")
        options.picture.write_bytes(browser.screenshot(whole=True))


if __name__ == "__main__":
    main()
