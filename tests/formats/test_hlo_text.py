"""HLO text in and out, against XLA's reading of the same text."""

import re

import numpy as np
import pytest
from hlo_oracle import PROGRAMS, as_xla_reads, program, verified

import hloom
from hloom import ops
from hloom.errors import Source
from hloom.ir import Computation, ElementType, Instruction, Module, Parameter, Shape

F32 = ElementType.F32


def module_of(root, *parameters):
    return Module("m", Computation.of("main", root, parameters))


def run(module, *arrays):
    return hloom.compile(module, backend="reference")(*arrays)


@pytest.mark.parametrize("name", PROGRAMS)
def test_xla_reads_the_print_as_it_reads_the_original(name):
    printed = str(verified(PROGRAMS[name]))
    assert as_xla_reads(printed) == as_xla_reads(PROGRAMS[name])
    assert str(verified(printed)) == printed


def test_the_programs_hold_every_op():
    modules = map(hloom.parse, PROGRAMS.values())
    seen = {type(i.op) for module in modules for c in module.computations() for i in c.instructions}
    assert seen >= set(ops.OP_CLASSES.values()) - {ops.EachElement, *ops.Factorisation.__subclasses__()}


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace("  ", "\t").replace(" = ", "\t=\t"),
    "comments": lambda text: '// a "note\n' + text.replace("\n", ' /* } " */ // {\n'),
    "blank lines": lambda text: "\n\n" + text.replace("\n", "\n \n\n"),
    "wrapped": lambda text: re.sub(r", (\w+=)", r",\n      \1", text).replace(", at", ",\n at"),
    "one line": lambda text: text.replace("\n", " "),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["indexing", "dense", "collectives"])
def test_a_file_reads_the_same_in_each_form(name, form, tmp_path):
    (tmp_path / "a.hlo").write_bytes(FORMS[form](PROGRAMS[name]).encode())
    assert str(hloom.load(tmp_path / "a.hlo")) == str(hloom.parse(PROGRAMS[name]))


def test_the_header_and_the_computation_can_be_left_out():
    module = verified("x = f32[2] parameter(0)\ny = f32[2] negate(x)")
    assert run(module, np.float32([1, -2]))[0].tolist() == [-1, 2]


def test_sources_come_from_stack_frames_and_from_metadata():
    module = hloom.parse(PROGRAMS["control"])
    roots = {computation.name: computation.root for computation in module.computations()}
    assert roots["flip"].source == Source("model.py", 27, "step")
    assert roots["fused"].source == Source("other.py", 3)
    assert "größe" in str(module)
    without_tables = hloom.parse(str(Module("m", module.entry)))
    assert Source("model.py", 27) in [c.root.source for c in without_tables.computations()]


@pytest.mark.parametrize(
    ("indices", "result", "offset", "vector_dim"),
    [("s32[3]", "f32[3,4]", 1, 1), ("s32[3,2,1]", "f32[3,2,4]", 2, 2)],
)
def test_the_gather_of_2018(indices, result, offset, vector_dim):
    root = (
        f"{result} gather(p0, p1), output_window_dims={{{offset}}}, elided_window_dims={{0}}, "
        "gather_dims_to_operand_dims={0}, window_bounds={1,4}"
    )
    module = verified(program(root, "f32[8,4]", indices))
    assert module.entry.root.op == ops.Gather((offset,), (0,), (0,), vector_dim, (1, 4))
    assert "window" not in str(module)


def test_the_dynamic_slices_of_2018():
    root = "f32[1,2] dynamic-slice(p0, p1), dynamic_slice_sizes={1,2}"
    table = np.arange(12, dtype=np.float32).reshape(3, 4)
    (part,) = run(verified(program(root, "f32[3,4]", "s32[2]")), table, np.int32([2, 1]))
    assert part.tolist() == [[9, 10]]


def test_the_custom_call_of_2018():
    root = (
        'f32[2,2] custom-call(p0), custom_call_target="f", opaque="x", operand_layout_constraints={f32[4,2]}'
    )
    printed = str(verified(program(root, "f32[4,2]")))
    assert 'backend_config="x", operand_layout_constraints={f32[4,2]{1,0}}' in printed


def test_the_newest_spellings_print_as_every_xla_reads_them():
    compare = verified(program("pred[] compare(p0, p0), direction=LT, order=TOTAL", "f32[]"))
    top = verified(program("(f32[1], s32[1]) topk(p0), k=1, is_stable=true", "f32[2]"))
    assert compare.entry.root.op.total_order and "TOTAL" in as_xla_reads(str(compare))
    assert "topk" in as_xla_reads(str(top))


@pytest.mark.parametrize(
    "root", ["f32[] stochastic-convert(p0, p0)", "pred[] compare(p0, p0), direction=LT, order=WEAK"]
)
def test_what_hloom_cannot_compute_prints_and_is_refused_when_run(root):
    module = verified(program(root, "f32[]"))
    assert root.replace("p0", "%p0") in str(module)
    with pytest.raises(hloom.UnsupportedError, match=re.search(r"(\S+)\(", root)[1]):
        run(module, np.float32(1))


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("[2,2]<=[2,2]T(1,0)", ((0, 2), (1, 3))),
        ("mesh['x'=2,'y'=2] {'x'}", ((0, 2), (1, 3))),
        ("mesh['x'=2,'y'=2] {'y','x'}", ((0, 2, 1, 3),)),
        ("mesh['x'=4] {'x':(2)2}", ((0, 1), (2, 3))),
        ("mesh['x'=2,'y'=2], device_ids=(3,1,2,0) {'y'}", ((3, 1), (2, 0))),
    ],
)
def test_short_forms_of_replica_groups(text, groups):
    module = verified(program(f"f32[] all-reduce(p0), replica_groups={text}, to_apply=add", "f32[]"))
    assert module.entry.root.op.replica_groups == groups


@pytest.mark.parametrize("type", [t for t in ElementType if t.bits > 1], ids=str)
def test_constants_keep_every_bit(type):
    if type.bits <= 16:
        bits = np.arange(0, 1 << type.bits, 1 if type.bits <= 8 else 13, dtype=f"u{type.bytes}")
    else:
        bits = np.random.default_rng(0).integers(0, 256, 2000 * type.bytes, np.uint8)
    constant = ops.constant(bits.view(type.dtype).reshape(2, -1))
    text = str(module_of(constant))
    assert hloom.parse(text).entry.root.op == constant.op
    assert "constant(" in as_xla_reads(text)


def test_floats_that_the_shortest_digits_would_lose():
    values = np.uint32([0x15AE43FD, 0x7F7FFFFF, 0x80000000, 1]).view(np.float32)
    text = str(module_of(ops.constant(values)))
    assert hloom.parse(text).entry.root.op.value.tobytes() == values.tobytes()
    assert "3.40282347e+38, -0," in as_xla_reads(text)


def test_constants_are_equal_by_bits():
    splat = ops.Constant(np.broadcast_to(np.float32("nan"), (1 << 20, 1 << 20)))
    assert splat == ops.Constant(np.broadcast_to(np.float32("nan"), (1 << 20, 1 << 20)))
    assert len({ops.Constant(np.broadcast_to(1.0, 999)), ops.Constant(np.ones(999))}) == 1
    assert ops.Constant(np.array(0.0)) != ops.Constant(np.array(-0.0))
    assert ops.Constant(np.arange(999) == 998) != ops.Constant(np.zeros(999, bool))
    assert ops.Constant(None) != ops.Constant(None)


def test_an_elided_constant_is_checked_and_printed():
    assert "constant({...})" in str(verified(program("f32[100] constant({...})")))


def test_a_scalar_written_for_an_array_means_what_it_means_to_xla():
    text = program("s32[3] constant(7)")
    assert run(verified(text))[0].tolist() == [7, 0, 0]
    assert as_xla_reads(str(verified(text))) == as_xla_reads(text)


def test_names_are_made_legal_and_distinct():
    value = first = Instruction(Parameter(0), (), Shape(F32), "x")
    for name in ["x", "x.1", "", "", "f32", "3d", "a b/é", "__x", "ROOT", "x"]:
        value = Instruction(ops.Elementwise("negate"), (value,), value.shape, name)
    text = str(Module("manual", Computation.of("", value, [first])))
    assert as_xla_reads(text).count("negate(") == 10
    assert [i.name for i in hloom.parse(text).entry.instructions[:3]] == ["x", "x.2", "x.1"]


def test_implicit_broadcasts_are_spelled_out_for_xla():
    x = Instruction(Parameter(0), (), Shape(F32, (1, 3)))
    wide = ops.make(ops.Broadcast((0, 1)), x, shape=Shape(F32, (9, 3)))
    low = ops.make(ops.Pad((), (), ()), ops.constant(0, F32), ops.constant(5, F32))
    high = ops.constant(np.broadcast_to(np.float32(1), (9, 3)))
    text = str(module_of(ops.make(ops.Elementwise("clamp"), low, wide, high), x))
    assert as_xla_reads(text).count("broadcast(") == 3 and "f32[3]{0} reshape" in text
    assert run(verified(text), np.float32([[-1, 0.5, 2]]))[0].tolist() == [[0, 0.5, 1]] * 9


def test_asynchronous_pairs_become_plain_ops():
    module = ops.synchronous(verified(PROGRAMS["asynchronous"]))
    hloom.verify(module)
    opcodes = [instruction.op.opcode for instruction in module.entry.instructions]
    assert opcodes == ["parameter", "call", "slice", "copy", "all-reduce", "all-gather", "collective-permute"]


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("", "1:1", "the text is empty"),
        ("ENTRY e {\n a = f32[] parameter(0)\n", "2:24", "or '}', but the text ends here"),
        ("e {\n a = f32[] add(b, b) }", "2:2", "no instruction 'b'"),
        ("e { a = f32[] parameter(0)\n a = f32[] negate(a) }", "2:2", "second instruction %a"),
        ("e { a = f33[] parameter(0) }", "1:5", "'f33' is not an element type"),
        ("e { a = f32[2,x] parameter(0) }", "1:5", "'x' cannot be the size"),
        ("e { a = f32[2,2]{0,0} parameter(0) }", "1:5", "needs a permutation of {0,1}"),
        ("e { a = f32[2] constant({1,2,3}) }", "1:5", "does not have the shape f32[2]"),
        ("e { a = u8[] constant(256) }", "1:5", "outside [0, 255]"),
        ("e { a = f16[] constant(1e9) }", "1:5", "outside the range of f16"),
        ("e { a = s32[] constant(1.5) }", "1:5", "not of type s32"),
        ("e { a = f32[] call(), to_apply=e }", "1:5", "no computation 'e'"),
        ("e { a = s32[2] iota() }", "1:5", "iota_dimension is missing"),
        ("e { a = s32[2] iota(), iota_dimension={0} }", "1:5", "iota_dimension is '{0}'"),
        ('e { a = f32[] parameter(0), metadata={op_name="x }', "1:5", "before a string"),
        ("e { a = f32[] parameter(0) b = f32[] negate(s32[] a) }", "1:28", "written as s32[]"),
        ("e { a = f32[] parameter(0) } /* open", "1:30", "found '/* open'"),
    ],
)
def test_broken_text_is_refused_at_its_place(text, place, words):
    with pytest.raises(hloom.InvalidError, match=f"^<text>:{place}: .*{re.escape(words)}"):
        hloom.parse(text)


def test_an_error_holds_no_control_characters():
    with pytest.raises(hloom.InvalidError) as caught:
        verified('e { a = f32[] parameter(1), metadata={source_file="\\033[2J" op_name="\x1b[31m"} }')
    assert "\x1b" not in str(caught.value) and "\\x1b[2J" in str(caught.value)
