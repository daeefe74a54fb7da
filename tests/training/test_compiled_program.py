"""The XLA program of an update, read for what would make it slow on a TPU."""

import dataclasses

import pytest
import tensorflow as tf

from tests import samples
from tests.training.rig import Rig
from tools.bench import hlo
from tools.bench.tpu_work import padded_flops
from tools.bench.xla_memory import compiled_update
from tpukit.config import Config
from tpukit.jobs.job import Job
from tpukit.jobs.plan import planner_for
from tpukit.planner import speed

LAYERS, WIDTH, HEAD, WORDS = 3, 256, 64, 1024
SHAPE = (
    f"num_hidden_layers={LAYERS},hidden_size={WIDTH},num_attention_heads={WIDTH // HEAD},"
    f"intermediate_size={4 * WIDTH},vocab_size={WORDS},max_position_embeddings=512"
)


@dataclasses.dataclass
class Update:
    task: object
    layout: object
    program: list

    def only(self, opcode):
        return [each for each in self.program if each.opcode == opcode]


@pytest.fixture(scope="module", params=["classification", "mlm"])
def update(request, tiny_model):
    flags = {"model": tiny_model(dropout=0.1), "from_scratch": True, "config_overrides": SHAPE}
    flags.update(task=request.param, accelerator="v3-8", max_seq_length=120)
    flags.update(batch_size=512, micro_batch_size=16)
    task, planner = planner_for(Job(Config.from_options(**flags)))
    layout = planner.choose().layout
    function, packed = compiled_update(task, layout)
    return Update(task, layout, hlo.instructions(function, packed))


def test_the_planner_counts_the_flops_that_the_program_has(update):
    layout = update.layout
    expected = speed.row_flops(update.task.architecture, layout.row_length, layout.slots)
    found = hlo.flops(update.program, layout.max_passes) / layout.max_rows
    assert found == pytest.approx(expected, rel=0.02)


def test_full_rows_take_fewer_flops_than_the_padded_step(update):
    found = hlo.flops(update.program, update.layout.max_passes) / update.layout.max_rows
    assert 0.6 < found / padded_flops(update.task) < 0.85


def test_large_matmuls_are_bfloat16_and_fill_their_tiles(update):
    total = hlo.flops(update.program)
    large = [dot for dot in update.only("dot") if dot.flops > total / 1000]
    assert hlo.flops(large) > 0.99 * total
    for dot in large:
        assert [operand.dtype for operand in dot.operands] == ["BF16", "BF16"]
        for array in (*dot.operands, dot.result):
            assert all(size % 8 == 0 for size in array.shape[-2:])
            assert array.shape[-1] % 128 == 0 or array.shape[-1] in (HEAD, update.layout.slots)


def test_only_the_word_embeddings_are_scattered_to(update):
    assert [each.result.shape for each in update.only("scatter")] == [(WORDS, WIDTH)]


def test_only_the_heads_are_transposed(update):
    """Once into heads and once out, in each direction, and the last block's queries by themselves.

    A swap of the last two axes is how a matmul reads its operand, and moves nothing.
    """
    shapes = [(each.operands[0].shape, each.result.shape) for each in update.only("transpose")]
    moved = [new for old, new in shapes if old[:-2] != new[:-2] and new[-1] > 1]
    assert [shape[-1] for shape in moved] == [HEAD] * (4 * LAYERS + 2)


def test_scores_are_summed_only_by_the_forward_softmax(update):
    length = update.layout.row_length
    over_scores = [r for r in update.only("reduce") if r.operands[0].shape[-2:] == (length, length)]
    assert len(over_scores) == 2 * (LAYERS - 1)  # its maximum and its sum; the last has few queries


def test_what_waits_for_the_backward_pass_is_16_bit(update):
    """Each kernel's inputs cross a barrier on their way there. Only the embeddings are wider."""
    tokens = update.layout.micro_batch_size * update.layout.row_length
    held = [x for each in update.only("opt-barrier") for x in each.operands]
    large = [x.dtype for x in held if x.size >= tokens * WIDTH]
    assert large.count("BF16") >= 10 * (LAYERS - 1)
    assert len(large) - large.count("BF16") == 1


def test_matrices_are_cast_once_for_all_passes(update):
    casts = [each for each in update.only("convert") if each.result.shape == (WIDTH, 4 * WIDTH)]
    assert [each.in_loop for each in casts if each.result.dtype == "BF16"] == [False] * LAYERS


def test_no_mask_is_drawn_and_no_indices_are_stored(update):
    assert all(each.result.size <= 4 for each in update.only("rng-bit-generator"))
    assert max(each.result.size for each in update.only("constant")) <= 4 * WIDTH


def test_a_run_is_traced_once_whatever_its_batches_hold(tiny_model):
    flags = {**samples.flags("classification"), "batch_size": 5, "micro_batch_size": 2}
    model = tiny_model(num_hidden_layers=1)
    rig = Rig(samples.data("classification", 13), model=model, kind="gpu", **flags)
    graph, updates = rig.step.builder.graph(rig.step.update), rig.updates()
    assert [graph(updates, tf.constant(n))["examples"] for n in (1, 2, 1)] == [5, 8, 5]
    assert graph.experimental_get_tracing_count() == 1
