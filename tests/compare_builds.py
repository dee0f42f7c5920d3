#!/usr/bin/env python3
"""Shows where two builds' outputs differ, for a change that should not alter them.

Each input is a capture, a folder of `hang -o`, or traces to import. Each build imports for itself.
"""

import argparse
import difflib
import hashlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

TABLES = ("ranks", "steps", "phases", "operations")


def outputs(build, inputs, scratch):
    """Gives the text of every output, by a name that is the same for each build."""
    texts = {}

    def run(*arguments, file=None):
        done = subprocess.run([build / "bin/ndtrace-cli", *arguments], capture_output=True, text=True, cwd=scratch)
        text = f"exit {done.returncode}\n{done.stdout}{done.stderr}".replace(scratch, "")
        text = re.sub(r"stood .* ago", "stood some time ago", text)
        if file and Path(scratch, file).exists():
            text += hashlib.sha256(Path(scratch, file).read_bytes()).hexdigest()
            Path(scratch, file).unlink()
        texts[" ".join(map(str, arguments))] = text

    previous = None
    for number, capture in enumerate(inputs):
        if (capture / "snapshot").exists() or any(capture.glob("part-*/snapshot")):
            run("hang", capture)
            run("hang", capture, "--json")
            if not any(capture.glob("part-*")):
                continue
        elif not any(capture.glob("part-*")):
            run("import", capture, "-o", f"imported-{number}", "--json")
            capture = f"imported-{number}"
        run("report", capture, "--html", "page.html", file="page.html")
        run("report", capture, "--json")
        for file in ("trace.pftrace", "trace.json"):
            run("export", capture, "-o", file, file=file)
        for table in TABLES:
            rows = f"SELECT * EXCLUDE (capture) FROM {table}"
            run("sql", capture, f"SELECT count(*), bit_xor(hash(t::VARCHAR)) FROM ({rows}) t")
        if previous:
            run("diff", previous, capture)
            run("diff", previous, capture, "--json")
        previous = capture
    return texts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path, help="a build folder")
    parser.add_argument("after", type=Path, help="another")
    parser.add_argument("inputs", type=Path, nargs="+")
    options = parser.parse_args()
    inputs = [path.resolve() for path in options.inputs]
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        before = outputs(options.before.resolve(), inputs, first)
        after = outputs(options.after.resolve(), inputs, second)
    changed = [name for name in before if before[name] != after.get(name)]
    for name in changed:
        lines = difflib.unified_diff(before[name].splitlines(), after.get(name, "").splitlines(), n=1, lineterm="")
        print(name, *(line[:200] for line in list(lines)[2:22]), sep="\n    ")
    print(f"{len(before) - len(changed)} of {len(before)} outputs are unchanged")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
