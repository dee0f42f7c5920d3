"""The manual's commands work, its samples are what they print, and its links lead somewhere."""

import os
import re
import shlex

import pytest
from harness.fakes import FAKE_ENV, FAKE_JOB, start_job
from harness.manual import FRAMEWORKS, PAGES, TRACES, commands_in, link_inputs, with_fresh_samples
from harness.product import AGENT, CLI, ROOT

needs_samples = pytest.mark.skipif(not (FRAMEWORKS and TRACES), reason="needs NDTRACE_SAMPLE_CAPTURES and _TRACES")
STEP = "push step; kernel gemm 2000 7; nccl 1 100 AllReduce:4096; kernel adam 100 7; pop; sync"
# These need a batch system's folders. tests/e2e/test_tables.py runs their like.
ON_A_CLUSTER = "/shared/"


def names(page):
    return str(page.relative_to(ROOT))


def run_in_order(product, port, commands):
    """Beside a job 4242 on fake GPUs, for which `torchrun` also stands. Each command has fresh inputs."""
    tools = product.folder / "tools"
    tools.mkdir()
    (tools / "torchrun").write_text(f"#!/bin/sh\nexec {shlex.join([str(FAKE_JOB), 'comm 1 0 1', *[STEP] * 20])}\n")
    (tools / "torchrun").chmod(0o755)
    env = {**FAKE_ENV, "PATH": f"{tools}:{CLI.parent}:{os.environ['PATH']}"}
    product.daemon("--lead=50ms", f"--peer-listen=127.0.0.1:{port}", f"--peers=127.0.0.1:{port}")
    job = start_job(product, 6, "4242")
    for rank, process in enumerate(job):
        process.do(f"comm 1 {rank} 6")

    made = []
    for command in commands:
        words = shlex.split(command, comments=True)
        folder = product.new_path("folder")
        folder.mkdir()
        output = words[words.index("-o") + 1] if "-o" in words else None
        link_inputs(folder, but=output)
        for path in made:
            if path.name != output and not (folder / path.name).exists():
                (folder / path.name).symlink_to(path)
        if words[1] in ("start", "stop", "fetch"):
            product.poll("stop", "-o", product.new_path("capture"))
        if words[1] in ("stop", "fetch"):
            product.start(6)
            for process in job:
                process.do(STEP, STEP, STEP)
        process = product.spawn(
            words, {**env, "CUDA_INJECTION64_PATH": AGENT if words[1] == "doctor" else None}, cwd=folder
        )
        if "--watch" in words:
            process.wait_for(lambda: "STEP" in process.stdout, "the first view")
            process.kill()
        else:
            # The walk-through's `after` is the faster one, so even --fail-above gives 0.
            process.succeed()
        if output:
            assert (folder / output).exists(), command
            made.append(folder / output)


@needs_samples
def test_the_commands_of_the_pages_work(product, cluster):
    commands = dict.fromkeys(command for page in PAGES for command in commands_in(page.read_text()))
    assert len(commands) > 25
    run_in_order(product, cluster.port, [command for command in commands if ON_A_CLUSTER not in command])


@needs_samples
def test_the_examples_of_the_help_work(product, cluster):
    overview = product.cli("--help").stdout
    helps = [product.cli(name, "--help").stdout for name in re.findall(r"^  (\w+)  ", overview, re.MULTILINE)]
    assert len(helps) > 10 and all(map(commands_in, helps))
    run_in_order(
        product, cluster.port, dict.fromkeys(command for text in (overview, *helps) for command in commands_in(text))
    )


@needs_samples
def test_the_samples_are_up_to_date(product):
    link_inputs(product.folder)
    for page in PAGES:
        assert with_fresh_samples(page.read_text(), product.folder) == page.read_text(), "run tests/manual.py"


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}

    linked = set()
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{names(page)}: {path}#{anchor}"
            linked.add(target)
    assert set(PAGES[1:]) <= linked


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 19_500
