"""The cost model against measurements. No test here times anything."""

import dataclasses

import numpy as np
import pytest

from tools.bench.gpu import fit
from tpukit.config import Mechanics
from tpukit.devices import table
from tpukit.models.architecture import Architecture
from tpukit.models.heads import Classifier, MaskedLM
from tpukit.planner import speed
from tpukit.planner.layout import Layout
from tpukit.planner.search import Planner
from tpukit.planner.workload import Workload

BASE, LARGE = (
    Architecture(Classifier.sized(fit.bert(*size), 2)) for size in ((12, 768), (24, 1024))
)
H100 = table.lookup("h100")
MLM = Architecture(MaskedLM(fit.bert(6, 768, 60000)))

# A second step, with other kernels: the busy milliseconds of an H100 in release 0.1.0's updates.
# Each has its model, passes, rows, length, slots and recompute.
OTHER_STEP = {
    "sst2-32": (BASE, 1, 8, 72, 16, "none", 5.6),
    "sst2, small passes": (BASE, 19.6, 10, 72, 16, "none", 78.8),
    "sst2, one pass": (BASE, 1, 208, 72, 16, "none", 30.4),
    "mrpc, small passes": (BASE, 20.5, 7, 104, 3, "none", 80.5),
    "mrpc, one pass": (BASE, 1, 144, 104, 3, "none", 29.8),
    "news, small passes": (BASE, 14.6, 2, 512, 2, "none", 79.4),
    "news, one pass": (BASE, 1, 32, 512, 2, "none", 40.1),
    "large 4 x 32": (LARGE, 4, 32, 512, 1, "none", 519),
    "large 8 x 2": (LARGE, 8, 2, 512, 1, "none", 114),
    "large 4 x 4": (LARGE, 4, 4, 512, 1, "none", 91.8),
    "large, attention": (LARGE, 2, 8, 512, 1, "attention", 90.5),
    "large, full": (LARGE, 1, 16, 512, 1, "full", 88.6),
    "mlm": (MLM, 1, 64, 128, 24, "none", 9.8),
}
HELD_OUT = ("mrpc, small passes", "mrpc, one pass", "news, small passes", "large 4 x 4", "mlm")


def parts(model, passes, rows, length, slots, recompute):
    layout = Layout(round(passes * rows), 1, length, slots, rows, recompute, "bfloat16")
    return speed.parts(model, layout, H100, passes, passes * rows)


def test_the_same_parts_describe_another_step_and_prefer_its_one_pass():
    fitted = [row for name, row in OTHER_STEP.items() if name not in HELD_OUT]
    costs = fit.fitted_costs([parts(*row[:-1]) for row in fitted], [r[-1] / 1e3 for r in fitted])
    found = {k: 1e3 * speed.seconds(parts(*row[:-1]), costs) for k, row in OTHER_STEP.items()}
    print(costs, {k: round(found[k] / row[-1] - 1, 2) for k, row in OTHER_STEP.items()})
    assert found == pytest.approx({k: row[-1] for k, row in OTHER_STEP.items()}, rel=0.25)
    for job in ("sst2", "mrpc", "news"):
        assert found[f"{job}, one pass"] < 0.7 * found[f"{job}, small passes"]


def test_the_costs_are_those_that_the_measurements_give():
    assert fit.costs_from(fit.read()) == pytest.approx(speed.COSTS, abs=0.011)


def test_every_measured_time_is_predicted():
    assert max(abs(each.time_error) for each in fit.read() if each.seconds) < 0.25


@pytest.mark.parametrize(("size", "published"), [((24, 1024), 212), ((12, 768), 593)])
def test_a_published_tpu_run_is_predicted(size, published):
    """cl-tohoku/bert-japanese pretrained at 256 x 512 on a v3-8, at so many sequences a second."""
    model = Architecture(MaskedLM(fit.bert(*size, 32768)))
    workload = Workload({512: 1}, 0.15, 80)
    plan = Planner(model, workload, table.lookup("v3-8"), 256, Mechanics()).choose()
    print(plan.layout, 256 / plan.work.seconds)
    assert 256 / plan.work.seconds == pytest.approx(published, rel=0.25)


def short_texts(device, batch_size=1024, **mechanics):
    lengths = Workload({length: 60_000 // length**2 for length in range(5, 67)})
    return Planner(BASE, lengths, table.lookup(device), batch_size, Mechanics(**mechanics))


@pytest.mark.parametrize("device", ["h100", "l4", "v5e-8", "v3-8"])
def test_the_usual_update_takes_one_pass(device):
    planner = short_texts(device)
    layout = planner.choose().layout
    rows = planner.workload.replica_rows(layout)
    assert (rows <= layout.micro_batch_size).mean() >= 0.5
    assert layout.micro_batch_size <= rows.max()


@pytest.mark.parametrize("asked", ["auto", "as planned"])
def test_a_row_too_many_costs_a_small_pass(asked):
    layout = short_texts("h100").choose().layout
    if asked != "auto":
        layout = short_texts("h100", micro_batch_size=layout.micro_batch_size).choose().layout

    def seconds(layout, rows):
        computed = speed.computed(layout, np.array([rows]))
        return speed.seconds(speed.parts(BASE, layout, H100, *computed))

    usual, one_size = layout.micro_batch_size, dataclasses.replace(layout, spill_rows=0)
    assert seconds(layout, usual + 1) < 1.25 * seconds(layout, usual)
    assert seconds(one_size, usual + 1) > 1.8 * seconds(layout, usual)


def test_one_size_is_compiled_where_a_second_would_save_little():
    assert short_texts("h100", batch_size=32).choose().layout.spill_rows == 0
    assert short_texts("h100", packing=False).choose().layout.spill_rows == 0


def test_a_huge_batch_does_not_fill_the_device():
    plan = Planner(BASE, Workload({512: 1}), table.lookup("h200"), 8192, Mechanics()).choose()
    assert plan.layout.micro_batch_size * 512 == 65536
