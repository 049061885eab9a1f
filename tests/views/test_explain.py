"""The notation computes what the op does, and the other facts are the compiler's own."""

import json
from itertools import product

import numpy as np
import pytest
from sample_programs import LOOKUP, LOOP, ODD_NAMES

import hloom
from hloom.views.arguments import made_up_arguments
from hloom.views.notation import notation_of
from hloom.views.stages import stage_names

COMBINERS = """
sum { p = s32[] parameter(0)\n q = s32[] parameter(1)\n ROOT r = s32[] add(p, q) }
most { p = s32[] parameter(0)\n q = s32[] parameter(1)\n ROOT r = s32[] maximum(p, q) }
last { p = s32[] parameter(0)\n ROOT q = s32[] parameter(1) }
back { p = s32[] parameter(0)\n q = s32[] parameter(1)\n ROOT r = s32[] subtract(q, p) }
swap { p = s32[] parameter(0)\n q = s32[] parameter(1)\n r = s32[] parameter(2)\n s = s32[] parameter(3)
       ROOT t = (s32[], s32[]) tuple(s, p) }
"""
FUNCTIONS = {
    "clamp": np.clip,
    "copy": np.copy,
    "maximum": max,
    "back": lambda p, q: q - p,
    "swap": lambda p, q, r, s: (s, p),
}
ROWS = (
    "update_window_dims={1}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1"
)
ACCESSES = [
    (
        "x[8,3] b[4]",
        "s32[4,3] gather(x, b), offset_dims={1}, collapsed_slice_dims={0}, start_index_map={0}, "
        "index_vector_dim=1, slice_sizes={1,3}",
    ),
    (
        "x[5,6,4] i[3,2,2]",
        "s32[2,3,3,2] gather(x, i), offset_dims={0,2}, collapsed_slice_dims={1}, "
        "start_index_map={2,0}, index_vector_dim=1, slice_sizes={2,1,3}",
    ),
    (
        "x[5,3,4] i[2,3,1]",
        "s32[2,3,2] gather(x, i), offset_dims={2}, collapsed_slice_dims={0}, start_index_map={2}, "
        "operand_batching_dims={1}, start_indices_batching_dims={1}, index_vector_dim=2, slice_sizes={1,1,2}",
    ),
    (
        "x[8,3] b[4]",
        "s32[4,3] gather(x, wide), offset_dims={1}, collapsed_slice_dims={0}, "
        "start_index_map={0,1}, index_vector_dim=1, slice_sizes={1,3}",
    ),
    (
        "x[5] i[]",
        "s32[] gather(x, i), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0}, "
        "index_vector_dim=0, slice_sizes={1}",
    ),
    ("x[5,4] i[] j[]", "s32[2,4] dynamic-slice(x, i, j), dynamic_slice_sizes={2,4}"),
    ("x[5,4] u[2,2] i[]", "s32[5,4] dynamic-update-slice(x, u, i, nine)"),
    *(
        ("x[4,3] i[9] u[9,2]", f"s32[4,3] scatter(x, i, u), {ROWS}, to_apply={f}")
        for f in ("sum", "most", "last", "back")
    ),
    (
        "x[4,3] y[4,3] i[9] u[9,2] v[9,2]",
        f"(s32[4,3], s32[4,3]) scatter(x, y, i, u, v), {ROWS}, to_apply=swap",
    ),
    (
        "x[3,5,4] i[2,3,6] u[2,3,3,6]",
        "s32[3,5,4] scatter(x, i, u), update_window_dims={0,2}, inserted_window_dims={}, "
        "input_batching_dims={0}, scatter_indices_batching_dims={1}, scatter_dims_to_operand_dims={2,1}, "
        "index_vector_dim=0, to_apply=back",
    ),
]


@pytest.mark.parametrize("drops", ["window", "element"])
@pytest.mark.parametrize(("parameters", "access"), ACCESSES)
def test_the_notation_computes_what_the_reference_does(parameters, access, drops):
    lines = [f"{p[0]} = s32{p[1:]} parameter({n})" for n, p in enumerate(parameters.split())]
    if "wide" in access:
        lines += ["tall = s32[1,4] reshape(b)", "wide = s32[4,2] broadcast(tall), dimensions={1,0}"]
    body = "\n".join([*lines, "nine = s32[] constant(9)", f"ROOT out = {access}"])
    module, rng = hloom.parse(f"{COMBINERS}\nENTRY main {{\n{body}\n}}"), np.random.default_rng(0)
    notation = notation_of(module.entry.root, drops)
    reference = hloom.compile(module, "reference", scatter_drops=drops)
    for _ in range(5):
        arguments = [rng.integers(-2, 6, shape.dims, np.int32) for shape in module.argument_shapes]
        names = FUNCTIONS | {p[0]: value for p, value in zip(parameters.split(), arguments)}
        names["out"] = np.zeros(module.result_shapes[0].dims, int)
        exec(notation.copy, names)
        for point in product(*map(range, notation.variables.values())):
            exec(notation.statement, names, scope := dict(zip(notation.variables, point)))
            names["out"] = scope.get("out", names["out"])
        results = names["out"] if isinstance(names["out"], tuple) else (names["out"],)
        np.testing.assert_array_equal(results, reference(*arguments))


def test_a_gather_is_shown_with_its_source_and_cost():
    explanation = hloom.explain(hloom.parse(LOOKUP), compile=False)
    assert "from model.py:27\n    rows[b, j] = table[clamp(ids[b], 0, 7), j]" in str(explanation)
    (rows,) = [entry for entry in explanation.as_dict()["instructions"] if entry["name"] == "rows"]
    assert (rows["flops"], rows["bytes_read"], rows["bytes_written"]) == (0, 48 + 16, 48)


def test_a_loop_counts_its_trips_and_the_parts_sum_to_the_total():
    facts = hloom.explain(hloom.parse(LOOP), compile=False).as_dict()
    first = facts["instructions"][0]
    assert (first["name"], first["runs"], first["transcendentals"]) == ("wave", 50, 50_000)
    assert facts["loops"][0]["trips"] == 50
    assert facts["total"] == {
        key: sum(entry[key] for entry in facts["instructions"]) for key in facts["total"]
    }


def test_the_decisions_are_the_executables():
    module = hloom.parse(LOOKUP)
    compiled, executable = (
        json.loads(json.dumps(hloom.explain(module).as_dict()))["compiler"],
        hloom.compile(module),
    )
    assert {kernel["name"] for kernel in compiled["kernels"]} == {k.name for k in executable.report.kernels}
    assert {"rows", "twice"} <= {part["name"] for part in compiled["kernels"][0]["fused"]}
    assert compiled["memory"]["temporaries"] == executable.temporary_bytes


def test_a_collective_names_its_cause():
    text = LOOKUP.replace("parameter(0)", "parameter(0), sharding={devices=[2,1]<=[2]}")
    explanation = hloom.explain(hloom.parse(text))
    assert explanation.as_dict()["compiler"]["collectives"]
    assert "Collectives" in str(explanation) and "on each of 2 devices" in str(explanation)


def test_a_program_that_cannot_run_is_still_explained():
    text = str(
        hloom.explain(
            hloom.parse(
                LOOKUP.replace("f32[8,3] parameter(0)", "f32[8,3] constant({...})").replace("(1)", "(0)")
            )
        )
    )
    assert "rows[b, j]" in text and "Not compiled" in text and "elided" in text


def test_every_stage_prints():
    explanation = hloom.explain(hloom.parse(LOOP))
    for name in stage_names()[: stage_names().index("lower")]:
        hloom.verify(hloom.parse(explanation.stage(name)))
    assert "define" in explanation.stage("llvm") and "hloom_main" in explanation.stage("assembly")
    for name in "lower", "record-layout", "horizontal-fusion", "coalescing", "loops":
        assert "while " in explanation.stage(name)


def test_control_characters_are_spelled_out():
    text = str(hloom.explain(hloom.parse(ODD_NAMES), compile=False))
    assert "\\x1b[31m \\u202e é" in text and "\x1b" not in text


def test_made_up_indices_spread_over_the_table():
    _, ids = made_up_arguments(hloom.parse(LOOKUP.replace("[8,", "[800,").replace("[4", "[400")))
    assert ids.min() >= 0 and 700 < ids.max() < 800


def test_a_profile_counts_runs_and_its_trace_nests():
    measured = hloom.profile(hloom.parse(LOOP), runs=3)
    facts = measured.as_dict()
    (wave,) = [kernel for kernel in facts["kernels"] if "model.py:9" in kernel["sources"]]
    assert (facts["calls"], wave["runs"]) == (3, 50) and wave["gb_per_second"] > 0
    assert "model.py:9" in str(measured)
    slices = [
        event for event in json.loads(json.dumps(measured.trace()))["traceEvents"] if event["ph"] == "X"
    ]
    calls = [event for event in slices if "call" in event["args"]]
    assert len(calls) == 3 < len(slices)
    for event in slices:
        assert any(c["ts"] <= event["ts"] and event["ts"] + event["dur"] <= c["ts"] + c["dur"] for c in calls)
