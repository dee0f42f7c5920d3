"""`import` on XLA profiles that are written here."""

import random

import pytest
from harness import xplane
from harness.product import Capture, assert_complete
from harness.profiled_job import Call, Kernel, Rank, assert_finds_straggler, simulated_job
from harness.wire import field, varint

JOB = simulated_job(slow_rank=2)


def imported(product, *inputs):
    summary = product.json("import", *inputs, "-o", product.new_path("capture"))
    return "\n".join(summary["notes"]), Capture(product, summary["capture"])


def test_one_process_drives_the_whole_mesh(product, tmp_path):
    planes = xplane.planes_of_mesh(JOB)
    planes[1].event(
        (9, "Stream #9(MemcpyH2D)"), "MemcpyH2D", 900_000, 900_100, memcpy_details="kind_src:pinned size:64"
    )
    planes[1].event((99, "XLA Ops"), "derived", 900_000, 900_100, kernel_details="grid:1,1,1")
    notes, capture = imported(product, xplane.write(tmp_path / "node0.renamed", planes))
    report = capture.report()
    assert notes == ""
    assert_complete(report, 4)
    assert_finds_straggler(report, 2)
    assert [(rank["host"], rank["kernels"]) for rank in report["ranks"]] == [("node0", len(JOB[0].kernels))] * 4
    assert report["ranks"][0]["copies"] == 1
    assert report["ranks"][3]["compute_ns"] == sum(k.end_ns - k.start_ns for k in JOB[3].kernels if not k.calls)


@pytest.mark.parametrize("global_ids", [True, False])
def test_a_file_for_each_host(product, tmp_path, global_ids):
    hosts = zip("ba" if global_ids else "ab", (JOB[:2], JOB[2:]))
    files = [
        xplane.write(tmp_path / f"{name}.xplane.pb", xplane.planes_of_mesh(ranks, global_ids=global_ids))
        for name, ranks in hosts
    ]
    assert_finds_straggler(imported(product, *files)[1].report(), 2)

    notes, capture = imported(product, files[1])
    assert ("global id is unknown" in notes) != global_ids
    assert capture.report()["quality"]["missing_ranks"] == ([0, 1] if global_ids else [2, 3])


IN_ORDER = list(range(8))
PAIRS, STRIDED = [[0, 1], [2, 3], [4, 5], [6, 7]], [[0, 2, 4, 6], [1, 3, 5, 7]]
GROUPS = {
    "listed": (xplane.listed_groups(STRIDED), IN_ORDER, STRIDED),
    "old_list": (b"".join(field(49, xplane.packed(1, pair)) for pair in PAIRS), IN_ORDER, PAIRS),
    "all": (b"", IN_ORDER, [IN_ORDER]),
    "iota": (xplane.iota_groups(2, 4, [4, 2], [1, 0]), IN_ORDER, STRIDED),
    "old_iota": (field(87, b"\x12" + xplane.iota_groups(4, 2, [8], [0])[2:]), [], PAIRS),
    "axis": (xplane.mesh_groups([4, 1, 2], 0), IN_ORDER, STRIDED),
    "two_axes": (xplane.mesh_groups([2, 2, 2], 2, 0), IN_ORDER, [[0, 1, 4, 5], [2, 3, 6, 7]]),
    "factor": (xplane.mesh_groups([8], (0, 2, 2)), IN_ORDER, [[0, 2], [1, 3], [4, 6], [5, 7]]),
    "transposed": (
        xplane.mesh_groups([2, 4], 1, ids=field(3, xplane.packed(1, [4, 2]) + xplane.packed(2, [1, 0]))),
        IN_ORDER,
        STRIDED,
    ),
    "assigned": (xplane.listed_groups([[0, 1, 2, 3], [4, 5, 6, 7]]), [0, 2, 4, 6, 1, 3, 5, 7], STRIDED),
}


def operations_of(product, tmp_path, opcode, groups, devices):
    kernel = Kernel("ncclDevKernel_Generic", 1000, 2000, 3000, calls=(Call("", (), 0),))
    hlo_proto = xplane.program({"only": (opcode, 4096, groups)}, devices)
    planes = xplane.planes_of([Rank(rank, [kernel], []) for rank in range(8)], hlo_proto, lambda call: "only")
    _, capture = imported(product, xplane.write(tmp_path / "a.xplane.pb", planes))
    return capture


@pytest.mark.parametrize("form", GROUPS)
def test_each_form_of_replica_groups(product, tmp_path, form):
    groups, devices, expected = GROUPS[form]
    capture = operations_of(product, tmp_path, "reduce-scatter", groups, devices)
    members = "SELECT string_agg(rank, ' ' ORDER BY rank) FROM operations WHERE matched = 'whole' GROUP BY communicator"
    assert sorted(list(map(int, row.split())) for row in rows(product, capture, members)) == expected
    assert rows(product, capture, "SELECT DISTINCT operation, bytes FROM operations") == [
        f"ReduceScatter,{4096 // len(expected[0])}"
    ]


def rows(product, capture, query):
    return [",".join(map(str, row.values())) for row in product.json("sql", capture.path, query)["rows"]]


def test_a_permutation_is_sends_and_receives(product, tmp_path):
    capture = operations_of(
        product, tmp_path, "collective-permute-start", xplane.permutation([(0, 3), (3, 5)]), IN_ORDER
    )
    found = rows(product, capture, "SELECT rank, operation, peer, bytes FROM operations ORDER BY 1, 2")
    assert found == ["0,Send,3,4096", "3,Recv,0,4096", "3,Send,5,4096", "5,Recv,3,4096"]


def test_dropped_events_rule_out_an_all_clear(product, tmp_path):
    warning = b"Detected GPU events dropped on a: 9 events dropped because total device(activity) events reaches max."
    notes, capture = imported(
        product, xplane.write(tmp_path / "a.xplane.pb", xplane.planes_of_mesh(simulated_job()), warning)
    )
    assert warning.decode() in notes and "nconclusive" in capture.report()["verdict"][0]


def test_a_cut_off_file_is_refused_or_says_so(product, tmp_path):
    path = xplane.write(tmp_path / "a.xplane.pb", xplane.planes_of_mesh(JOB))
    whole = path.read_bytes()
    for size in [1, 2, len(whole) - 1, *random.Random(1).sample(range(len(whole)), 8)]:
        path.write_bytes(whole[:size])
        process = product.cli("import", path, "-o", product.new_path("capture"))
        assert process.exit_code == 1 and "is cut off" in process.stderr
    path.write_bytes(whole[: -len(field(4, b"a"))])
    assert "may be cut off" in imported(product, path)[0]


HOSTILE = {
    "empty": (b"", "is empty"),
    "huge_length": (b"\x0a" + varint(1 << 63), "is cut off"),
    "zeros": (bytes(100_000), "is malformed"),
    "many_planes": (field(1, b"") * 5000, "more than 4096 planes"),
    "gpu_number": (field(1, field(2, b"/device:GPU:4000000000")), "has a GPU 4000000000"),
    "tpu": (field(1, field(2, b"/device:TPU:0")), "has no GPU kernels"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_profile_is_refused(product, tmp_path, case):
    content, message = HOSTILE[case]
    (tmp_path / "a.xplane.pb").write_bytes(content)
    process = product.cli("import", tmp_path / "a.xplane.pb", "-o", product.new_path("capture"))
    assert process.exit_code == 1 and message in process.stderr


def test_groups_that_cannot_be_true_give_no_communicator(product, tmp_path):
    forms = [xplane.iota_groups(1, 2, [1 << 40, 1 << 40], [0, 1]), xplane.iota_groups(4, 2, [4, 2], [7, 7])]
    forms += [xplane.mesh_groups([8], (0, 3, 2)), xplane.mesh_groups([8], 0, 0), xplane.listed_groups([[0, 99]])]
    hlo_proto = xplane.program({str(i): ("all-reduce-start", 64, form) for i, form in enumerate(forms)}, IN_ORDER)
    kernels = [
        Kernel("ncclDevKernel_Generic", 10 * i + 1, 10 * i + 2, 10 * i + 5, calls=(Call("", (), i),)) for i in range(5)
    ]
    planes = xplane.planes_of([Rank(0, kernels, [])], hlo_proto, lambda call: str(call.size))
    assert (
        "5 communication kernel(s) have no group"
        in imported(product, xplane.write(tmp_path / "a.xplane.pb", planes))[0]
    )
