"""The three binaries can be copied to any node, and the agent brings nothing into a job's symbol table."""

import re

import pytest
from harness.product import AGENT, CLI, DAEMON, ROOT

pytestmark = pytest.mark.plain_build


def test_the_agent_exports_only_its_entry_points(product):
    table = product.spawn(["nm", "--dynamic", "--defined-only", "--just-symbols", AGENT]).succeed().stdout
    plugins = {f"ncclProfiler_v{version}" for version in range(1, 7)}
    assert set(table.split()) == {"InitializeInjection", "InitializeInjectionNvtx2", *plugins}


@pytest.mark.parametrize("binary", [AGENT, DAEMON, CLI], ids=lambda path: path.name)
def test_only_glibc_is_needed(product, binary):
    section = product.spawn(["readelf", "--dynamic", binary]).succeed().stdout
    needed = set(re.findall(r"\(NEEDED\).*\[(?:lib)?([a-z_+]+)", section))
    assert {"c"} <= needed <= {"c", "m", "dl", "rt", "pthread", "ld"}


@pytest.mark.parametrize("binary", [AGENT, *sorted(CLI.parent.glob("ndtrace*"))], ids=lambda path: path.name)
def test_no_symbol_is_newer_than_glibc_2_28(product, binary):
    section = product.spawn(["readelf", "--version-info", binary]).succeed().stdout
    versions = set(re.findall(r"Name: GLIBC_(\S+)", section))
    assert versions and all(re.fullmatch(r"2\.(1?\d|2[0-8])(\.\d+)?", version) for version in versions), versions


@pytest.mark.parametrize("binary", [AGENT, DAEMON, CLI], ids=lambda path: path.name)
def test_segments_suit_the_largest_pages_of_the_processor(product, binary):
    headers = product.spawn(["readelf", "--wide", "--file-header", "--segments", binary]).succeed().stdout
    alignments = {int(each, 16) for each in re.findall(r"^ +LOAD .* (0x\w+)$", headers, re.MULTILINE)}
    assert min(alignments) >= (65536 if "AArch64" in headers else 4096)


def test_a_newer_symbol_is_explained(product):
    def explain(symbol):
        return product.spawn([ROOT / "cmake/explain-undefined-symbol.sh", "undefined-symbol", symbol]).succeed().stderr

    assert "base/glibc/newer_symbols.cc" in explain("close_range")
    assert explain("ncclAllReduce") == ""
