"""What a kernel takes, what it leaves out, and when it compiles."""

import llvmlite.binding
import pytest
import torch
from graph import pendulums
from graph.runners import uniform, with_each_emitter

from torchrl_fe.graph.control import Loop, call, repeat, when
from torchrl_fe.graph.emitters import llvm
from torchrl_fe.graph.kernel import Kernel, Whole
from torchrl_fe.graph.nodes import Graph, Node
from torchrl_fe.graph.operations import REAL, kind_of
from torchrl_fe.graph.program import Program
from torchrl_fe.graph.trees import graph_of

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool]
DTYPES += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32]


@with_each_emitter
def test_each_input_type_is_widened(run):
    numbers = torch.arange(-9, 9).view(3, 2, 3)
    inputs = [(numbers / 7 if dtype.is_floating_point else numbers * 14).to(dtype) for dtype in DTYPES]
    for given, found in zip(inputs, run(lambda *inputs: inputs, *inputs), strict=True):
        assert found.dtype == kind_of(given.dtype).value
        assert torch.equal(found, given.to(found.dtype))


@with_each_emitter
def test_any_number_of_rows_and_any_layout(run):
    def function(x, absent, empty):
        return x * 2, graph_of(x).row(), absent, empty

    for rows in (0, 1, 3, 8, 31, 32, 33, 65):
        x = uniform(2, rows).T
        doubled, numbers, absent, empty = run(function, x, None, torch.zeros(rows, 0))
        assert torch.equal(doubled, x * 2)
        assert torch.equal(numbers, torch.arange(rows))
        assert absent is None
        assert empty.shape == (rows, 0)


@with_each_emitter
def test_no_gradient_passes(run):
    x = uniform(5).requires_grad_()
    found = run(lambda x: repeat(2, lambda _, x: x * 2, x), x)
    assert not found.requires_grad
    assert torch.equal(found, x * 4)


def test_batches_of_other_sizes_are_refused_before_they_are_read():
    with pytest.raises(ValueError, match="rows"):
        Kernel(lambda x, y: x + y)(uniform(9), uniform(8))
    with pytest.raises(ValueError, match="rows"):
        Kernel(lambda x: call(lambda x: [x[:1]], [x], [(REAL, ())]))(uniform(9))


def test_threads_share_the_rows(threads, monkeypatch):
    spans = []
    run_all = llvm.run_all
    monkeypatch.setattr(llvm, "run_all", lambda work, starts: (spans.extend(starts), run_all(work, starts)))
    threads(3)
    starts = 3 * uniform(5003, 2)
    table = pendulums.table_for(2)
    record = torch.full((6, 2, 4001), torch.nan, dtype=torch.float64)
    found = Kernel(pendulums.rollout)(starts, 6, 0.2, Whole(table), Whole(record))
    *expected, states = pendulums.rollout_in_torch(starts, 6, 0.2, table)
    assert len(spans) > 3
    torch.testing.assert_close(
        (*found, record), (*expected, states[..., :4001]), rtol=0, atol=1e-13, equal_nan=True
    )


def segment_of(function):
    graph = Graph()
    x = graph.leaf("row", REAL, None, graph.top)
    graph.top.statements.append(x)
    (segment,) = Program(graph, [], function(x), has_loops=True).steps
    return segment


def operations(statements):
    return [each.op if isinstance(each, Node) else operations(each.body) for each in statements]


def test_what_no_result_needs_is_dropped():
    def function(x):
        call(pytest.fail, [x.exp()], [(REAL, ())])
        repeat(3, lambda _, y: y.log(), x)
        return repeat(3, lambda _, pair: (pair[0].sin(), pair[1].cos()), (x, x))[0]

    segment = segment_of(function)
    assert operations(segment.statements) == ["row", ["sin"]]
    assert [len(each.carried) for each in segment.statements if isinstance(each, Loop)] == [1]


def test_work_leaves_a_loop_and_is_shared_but_stays_in_a_branch():
    looped = segment_of(
        lambda x: repeat(3, lambda _, y: y * x.sin() + x.sin() * x.graph.constant(2.0).exp(), x)
    )
    assert operations(looped.statements) == ["row", "sin", "mul", ["mul", "add"]]
    assert operations(looped.prologue) == ["exp"]
    branched = segment_of(lambda x: when(x > 0, lambda _: x.sin(), x))
    assert operations(branched.statements) == ["row", "lt", ["sin", "where"]]


def scaling_by(factor, count):
    return lambda x, shift: repeat(count, lambda _, x: x * factor + shift, x)


def test_another_constant_reuses_the_machine_code():
    x = uniform(5)
    Kernel(scaling_by(0.3, 2))(x, 0.25)
    compilations = llvm._code_of.cache_info().misses
    assert torch.equal(Kernel(scaling_by(-1.7, 1))(x, 1.0), x * -1.7 + 1)
    assert llvm._code_of.cache_info().misses == compilations


def test_code_is_tuned_once_it_has_run_for_long_enough_and_gives_the_same_bits(monkeypatch):
    tiers = []
    compiled = llvm._compiled
    monkeypatch.setattr(llvm, "_compiled", lambda *given: tiers.append(given[-1]) or compiled(*given))
    monkeypatch.setattr(llvm, "_SECONDS_TO_TUNE", (1e-12, 0))
    monkeypatch.setattr(llvm, "_SECONDS_LOST_IN_HASTE", 0)
    llvm._code_of.cache_clear()
    kernel = Kernel(lambda x: repeat(7, lambda _, x: (x * 1.3).sin() + x.exp().sqrt() / 3, x))
    first, second, third = (kernel(uniform(101)) for _ in range(3))
    assert tiers == [False, True]
    assert torch.equal(first, second)
    assert torch.equal(first, third)


@pytest.mark.parametrize(
    ("triple", "processor", "lanes", "expected"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", 8, "%zmm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 4, "fmla"),
    ],
)
def test_a_rollout_compiles_for_other_processors(monkeypatch, triple, processor, lanes, expected):
    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    try:
        target = llvmlite.binding.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this llvmlite has no target {triple}")
    texts = []
    code_of = llvm._code_of
    monkeypatch.setattr(llvm, "_code_of", lambda text, lanes: texts.append(text) or code_of(text, lanes))
    monkeypatch.setattr(llvm, "_lanes_per_vector", lambda: lanes)
    record = torch.zeros(1, 2, 1, dtype=torch.float64)
    Kernel(pendulums.rollout)(uniform(1, 2), 1, 0.2, Whole(pendulums.table_for(2)), Whole(record))
    machine = target.create_target_machine(cpu=processor, opt=1)
    assert expected in machine.emit_assembly(llvmlite.binding.parse_assembly(texts[0]))
