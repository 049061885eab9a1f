"""Past a limit the refusal is short and names it. Below the limits nothing recurses with the program."""

import resource
import subprocess
import sys

import numpy as np
import pytest
from hlo_oracle import PROGRAMS, program, verified

import hloom
from hloom import limits
from hloom.options import Options


def nested_calls(levels, calls):
    lines = ["c0 { x = f32[] parameter(0)  y = f32[] negate(x) }"]
    for level in range(1, levels + 1):
        steps = " ".join(f"x{n + 1} = f32[] call(x{n}), to_apply=c{level - 1}" for n in range(calls))
        lines.append(f"c{level} {{ x0 = f32[] parameter(0) {steps} }}")
    return "\n".join(lines)


def doubling_tuples(levels):
    return "t0 = f32[] parameter(0)\n" + "\n".join(f"t{n + 1} = tuple(t{n}, t{n})" for n in range(levels))


DEEP = 100_000
BEYOND = {
    "shape": (program("(" * DEEP + "f32[]" + ")" * DEEP + " parameter(0)"), limits.NESTING),
    "unclosed": (program("f32[] negate" + "(" * DEEP), limits.NESTING),
    "operands": (program("f32[] " + "negate(" * DEEP + "p0" + ")" * DEEP, "f32[]"), limits.NESTING),
    "literal": (program("(f32[]) constant(" + "(" * DEEP + ")"), limits.NESTING),
    "attribute": (program("f32[] parameter(0), backend_config=" + "{" * DEEP), limits.NESTING),
    "rank": (program(f"f32[{','.join('1' * DEEP)}] parameter(0)"), limits.RANK),
    "overflow": (program("f32[4294967296,4294967296,4294967296] parameter(0)"), limits.ELEMENTS),
    "empty overflow": (program("f32[0,4294967296,4294967296] parameter(0)"), limits.ELEMENTS),
    "doubling calls": (nested_calls(60, 2), limits.INSTRUCTIONS),
    "deep calls": (nested_calls(2000, 1), limits.CALL_DEPTH),
    "doubling tuples": (doubling_tuples(60), limits.TUPLE_LEAVES),
    "groups": (
        program("f32[] all-reduce(), replica_groups=[1,9999999999]<=[9999999999], to_apply=add"),
        limits.DEVICES,
    ),
    "partitions": (
        "HloModule m, num_partitions=9999999999\n" + program("f32[] parameter(0)"),
        limits.DEVICES,
    ),
}


@pytest.mark.parametrize("case", BEYOND)
def test_a_refusal_names_the_limit(case):
    text, limit = BEYOND[case]
    with pytest.raises(hloom.UnsupportedError, match=f"{limit.name}.* limit of {limit.most:,}") as caught:
        verified(text)
    assert len(str(caught.value)) < 400


def test_a_file_too_large_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.hlo", "wb") as file:
        file.truncate(limits.FILE_BYTES.most + 1)
    with pytest.raises(hloom.UnsupportedError, match="file size"):
        hloom.load(tmp_path / "huge.hlo")


@pytest.mark.parametrize(
    "root", ["x" * DEEP, f"f32[] negate({'x' * DEEP})", f"({'f32[], ' * 9999}s32[]) tuple()"], ids=len
)
def test_an_error_quotes_little_of_a_long_line(root):
    with pytest.raises(hloom.InvalidError) as caught:
        verified(program(root))
    assert len(str(caught.value)) < 700


def test_a_file_cut_short_anywhere_is_refused():
    text = PROGRAMS["outside"].rstrip()
    for end in range(text.index("ENTRY") + 1, len(text)):
        with pytest.raises(hloom.InvalidError):
            hloom.parse(text[:end])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        (nested_calls(60, 2), "after inlining"),
        (program("f32[1000000,1000000] iota(), iota_dimension=0"), "memory needed"),
    ],
    ids=["empty", "doubling calls", "4 TB"],
)
def test_the_command_refuses_within_4_gb(text, words, tmp_path):
    (tmp_path / "a.hlo").write_text(text)
    done = subprocess.run(
        [sys.executable, "-c", "from hloom.cli import main; main()", "run", tmp_path / "a.hlo"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30)),
    )
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (1, True, False), (
        done.stderr
    )


def test_programs_at_the_limits_run():
    deep = verified(nested_calls(limits.CALL_DEPTH.most, 1))
    assert (
        hloom.compile(deep, backend="reference")(np.float32(2)) == hloom.compile(deep)(np.float32(2)) == (-2,)
    )
    depth = limits.NESTING.most
    assert str(verified(program("(" * depth + "f32[]" + ")" * depth + " parameter(0)"))).count("(") > depth


def test_conditionals_nest_a_thousand_deep(backend):
    lines = ["c0 { x = f32[] parameter(0)  y = f32[] negate(x) }", "keep { x = f32[] parameter(0) }"]
    lines += (
        f"c{n} {{ x = f32[] parameter(0)  k = f32[] constant({n})  p = pred[] compare(x, k), direction=LT"
        f"  y = f32[] conditional(p, x, x), true_computation=c{n - 1}, false_computation=keep }}"
        for n in range(1, 1001)
    )
    run = hloom.compile(verified("\n".join(lines)), backend)
    assert [run(np.float32(x))[0] for x in (0.5, 1, 2000)] == [-0.5, 1, 2000]


def test_a_containers_quotas_hold(tmp_path, monkeypatch):
    files = {
        "self": "0::/pod/own\n4:cpu,cpuacct:/old\n",
        "pod/cpu.max": "50000 100000",
        "pod/memory.max": "123456789",
        "pod/own/cpu.max": "max 100000",
        "pod/own/memory.max": "max",
        "cpu,cpuacct/cpu.cfs_quota_us": "-1",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_cgroup_settings", limits._cgroup_settings.__wrapped__)
    monkeypatch.delenv("HLOOM_NUM_THREADS", raising=False)
    assert (Options().threads, limits.memory_limit()) == (1, 123456789)


def test_a_chain_of_100_000_instructions():
    steps = "\n".join(f"v{n + 1} = s32[] add(v{n}, v0)" for n in range(100_000))
    module = verified(f"v0 = s32[] parameter(0)\n{steps}")
    assert str(module).count("add(") == 100_000
    assert hloom.compile(module, backend="reference")(np.int32(3)) == (300_003,)


def test_a_long_chain_compiles_for_a_caller_near_the_end_of_the_stack():
    steps = "\n".join(f"x{n + 1} = f32[99] sqrt(x{n})" for n in range(300))
    module, limit = hloom.parse(f"x0 = f32[99] parameter(0)\n{steps}"), sys.getrecursionlimit()

    def descend(frames):
        return descend(frames - 1) if frames else hloom.compile(module)(np.full(99, 7, np.float32))

    sys.setrecursionlimit(1000)
    try:
        np.testing.assert_array_equal(descend(700)[0], 1)
    finally:
        sys.setrecursionlimit(limit)
