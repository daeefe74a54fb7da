"""Plans for a few long texts among short ones. They need no framework."""

import pytest

from tpukit.config import Mechanics
from tpukit.devices import table
from tpukit.models.architecture import Architecture
from tpukit.models.heads import Classifier
from tpukit.models.spec import ModelSpec
from tpukit.planner import speed
from tpukit.planner.search import Planner
from tpukit.planner.workload import Workload

MODEL = Architecture(Classifier.sized(ModelSpec.from_config({"model_type": "modernbert"}), 2))


def plan(lengths, batch_size=32, device="v5e-1", complete=True):
    workload = Workload(lengths, complete=complete)
    return Planner(MODEL, workload, table.lookup(device), batch_size, Mechanics()).choose()


def test_one_long_text_adds_only_its_own_flops():
    without, with_it = (plan({20: 3000, **long}) for long in ({}, {8192: 1}))
    added = (with_it.work.flops - without.work.flops) * 3001 / 32
    assert added == pytest.approx(speed.row_flops(MODEL, 8192, 1), rel=0.1)


def test_it_does_not_lengthen_the_rows_of_those_between():
    assert plan({30: 3000, 2100: 100, 8192: 1}).layout.row_length == 2176


@pytest.mark.parametrize(
    ("long", "complete", "rows"),
    [(1, True, range(1, 2)), (9000, True, range(20, 60)), (1, False, [1024])],
)
def test_the_buffers_have_room_for_as_many_long_texts_as_can_meet(long, complete, rows):
    assert plan({30: 3_000_000, 8192: long}, 1024, complete=complete).layout.long.max_rows in rows


def test_only_the_long_rows_recompute_where_only_they_must():
    layout = plan({30: 3000, 8192: 1}, device="v2-8").layout
    assert (layout.recompute, layout.long.recompute) == ("none", "full")
