"""The native collectives: at the edges of their chunks, in long loops, and with devices that come late."""

import os
import signal
import threading
import time
from functools import reduce

import ml_dtypes
import numpy as np
import pytest
from collective_programs import COMBINERS

import hloom
from hloom.runtime.devices.exchanges import CHUNK_BYTES
from hloom.runtime.ordinal import current_ordinal

TYPES = {"f32": np.float32, "s8": np.int8, "bf16": ml_dtypes.bfloat16, "c128": np.complex128}
CHUNK = CHUNK_BYTES // 4


def compiled(devices, type, body, others=""):
    combiners = COMBINERS.format(type=type).replace("maximum(a, b)", "add(a, b)")
    text = f"HloModule m, replica_count={devices}\n{combiners}\n{others}\nENTRY main {{ {body} }}"
    return hloom.compile(hloom.parse(text))


def random(type, *shape):
    return (np.random.default_rng(0).standard_normal(shape) * 9).astype(TYPES[type])


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize(("devices", "size"), [(1, 9), (3, 1), (2, CHUNK), (5, 7 * CHUNK + 3)])
def test_every_device_gets_the_bits_of_the_groups_order(type, devices, size):
    order, x = [*reversed(range(devices))], random(type, devices, size)
    groups = str(order).replace("[", "{{").replace("]", "}}")
    body = f"""x = {type}[{size}] parameter(0)
        ROOT y = {type}[{size}] all-reduce(x), replica_groups={groups}, to_apply=subtract"""
    for (result,) in compiled(devices, type, body).on_devices(*x[:, None]):
        np.testing.assert_array_equal(result, reduce(np.subtract, x[order]))


@pytest.mark.parametrize(
    ("rows", "run"), [(5000, 1), (3000, 2), (900, 7), (3, CHUNK + 5), (2, 2 * CHUNK), (0, 3)]
)
def test_parts_along_a_minor_dimension(rows, run):
    x, part, whole = random("f32", 3, rows, 3 * run), f"f32[{rows},{run}]", f"f32[{rows},{3 * run}]"
    body = f"""x = {whole} parameter(0)
        a = {part} reduce-scatter(x), dimensions={{1}}, replica_groups={{}}, to_apply=add
        b = {whole} all-gather(a), dimensions={{1}}, replica_groups={{}}
        c = {whole} all-to-all(x), dimensions={{1}}, replica_groups={{}}
        ROOT t = ({part}, {whole}, {whole}) tuple(a, b, c)"""
    total = x[0] + x[1] + x[2]
    for device, (a, b, c) in enumerate(compiled(3, "f32", body).on_devices(*x[:, None])):
        own = slice(device * run, (device + 1) * run)
        np.testing.assert_array_equal(a, total[:, own])
        np.testing.assert_array_equal(b, total)
        np.testing.assert_array_equal(c, np.hstack(x[:, :, own]))


LOOP = """
more {{
  s = (u32[], u32[]) parameter(0)
  i = u32[] get-tuple-element(s), index=0
  n = u32[] constant({trips})
  ROOT go = pred[] compare(i, n), direction=LT
}}
step {{
  s = (u32[], u32[]) parameter(0)
  i = u32[] get-tuple-element(s), index=0
  x = u32[] get-tuple-element(s), index=1
  pairs = u32[] all-reduce(x), replica_groups={{{{0,1}},{{2,3}},{{4,5}}}}, to_apply=add
  mixed = u32[] add(pairs, x)
  moved = u32[] collective-permute(mixed), source_target_pairs={{{{0,2}},{{2,4}},{{4,0}},{{1,5}},{{5,1}}}}
  y = u32[] add(moved, i)
  one = u32[] constant(1)
  j = u32[] add(i, one)
  ROOT t = (u32[], u32[]) tuple(j, y)
}}"""
RUN_LOOP = """x = u32[] parameter(0)
    zero = u32[] constant(0)
    s = (u32[], u32[]) tuple(zero, x)
    ROOT w = (u32[], u32[]) while(s), condition=more, body=step"""


def test_overlapping_parties_keep_in_step():
    x = np.arange(1, 7, dtype=np.uint32)
    results = compiled(6, "u32", RUN_LOOP, LOOP.format(trips=3000)).on_devices(*x[:, None])
    for trip in range(3000):
        x = (x + x.reshape(3, 2).sum(1, dtype=x.dtype).repeat(2))[[4, 5, 0, 3, 2, 1]]
        x[3] = 0
        x += trip
    assert [y for _, y in results] == x.tolist()


def test_ctrl_c_ends_devices_that_would_meet_for_ever(interruptible):
    run, threads = compiled(6, "u32", RUN_LOOP, LOOP.format(trips=2**32 - 1)), set(threading.enumerate())
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(KeyboardInterrupt):
        run(np.uint32(1))
    for thread in set(threading.enumerate()) - threads:
        thread.join(60)
        assert not thread.is_alive()


@pytest.mark.parametrize("fails", [False, True])
def test_sleepers_wake_for_a_late_device(fails):
    def dawdle(operands, results, config):
        if current_ordinal() == 1:
            time.sleep(0.05)
            if fails:
                raise ZeroDivisionError
        return operands

    hloom.register_custom_call("dawdle", dawdle)
    body = """x = f32[] parameter(0)
        late = f32[] custom-call(x), custom_call_target="dawdle"
        ROOT y = f32[] all-reduce(late), replica_groups={}, to_apply=add"""
    run, x = compiled(3, "f32", body), np.float32([[1], [2], [4]])
    if fails:
        with pytest.raises(ZeroDivisionError):
            run.on_devices(*x)
    else:
        assert run.on_devices(*x) == [(7,)] * 3


@pytest.mark.parametrize(("other", "expected"), [("add", 3), ("subtract", None)])
def test_only_like_collectives_of_two_branches_meet(other, expected):
    branch = "{{ x = u32[] parameter(0) ROOT y = u32[] all-reduce(x), replica_groups={{}}, to_apply={} }}"
    branches = f"first {branch.format('add')} second {branch.format(other)}"
    body = """x = u32[] parameter(0)
        id = u32[] replica-id()
        which = s32[] convert(id)
        ROOT y = u32[] conditional(which, x, x), branch_computations={first, second}"""
    run, x = compiled(2, "u32", body, branches), np.uint32([[1], [2]])
    if expected:
        assert run.on_devices(*x) == [(expected,)] * 2
    else:
        with pytest.raises(hloom.InvalidError, match="device 0 waits for device 1"):
            run.on_devices(*x)


@pytest.mark.parametrize(
    ("op", "result"),
    [("all-gather", "(f32[0,4], f32[3,4])"), ("all-to-all", "(f32[0,2], f32[3,2])")],
)
def test_every_operand_must_fit_the_group(op, result):
    body = f"""a = f32[0,2] parameter(0)
        b = f32[3,2] parameter(1)
        ROOT y = {result} {op}(a, b), dimensions={{{int(op == "all-gather")}}}, replica_groups={{}}"""
    with pytest.raises(hloom.InvalidError, match="do not fit groups of 4"):
        compiled(4, "f32", body)


def test_groups_of_several_sizes():
    body = "x = f32[] parameter(0) ROOT y = f32[] all-reduce(x), replica_groups={{0,3,1},{2}}, to_apply=add"
    assert compiled(4, "f32", body).on_devices(*np.float32([[1], [2], [4], [8]])) == [
        (11,),
        (11,),
        (4,),
        (11,),
    ]
