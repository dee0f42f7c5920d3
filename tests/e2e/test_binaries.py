"""The three binaries can be copied to any node, and the agent brings nothing into a job's symbol table."""

import re

import pytest
from harness.product import AGENT, CLI, DAEMON

pytestmark = pytest.mark.plain_build


def test_the_agent_exports_only_its_entry_points(product):
    table = product.spawn(["nm", "--dynamic", "--defined-only", "--just-symbols", AGENT]).succeed().stdout
    plugins = {f"ncclProfiler_v{version}" for version in range(1, 7)}
    assert set(table.split()) == {"InitializeInjection", "InitializeInjectionNvtx2", *plugins}


@pytest.mark.parametrize("binary", [AGENT, DAEMON, CLI], ids=lambda path: path.name)
def test_only_glibc_and_zlib_are_needed(product, binary):
    section = product.spawn(["readelf", "--dynamic", binary]).succeed().stdout
    needed = set(re.findall(r"\(NEEDED\).*\[(?:lib)?([a-z_+]+)", section))
    assert {"c"} <= needed <= {"c", "m", "dl", "rt", "pthread", "ld", "z"}
