"""How long saving bert-base holds up training, beside a plain copy of its state to host memory.

    python -m tools.bench.checkpoint_stall

While the file is written, the main thread ticks as a training loop would, and adds up any waits.
"""

import statistics
import tempfile
import time

from tools.bench import generated
from tpukit.config import Config
from tpukit.devices import startup
from tpukit.jobs.job import Job
from tpukit.runs.store import CheckpointStore


def main() -> None:
    startup.load_tensorflow()
    from tpukit.models.network import Network
    from tpukit.training.optimizer import AdamW

    task = Job(Config.from_options(model=generated.MODEL)).task_with(None)
    task = task.settled(None)
    weights = Network(task.architecture, "float32").trained_weights()
    state = {**weights, **AdamW(weights, task.config.maths, 1).state()}

    copies, stalls, writes = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        store = CheckpointStore(folder, limit=1)
        for step in range(5):
            for _ in range(2):  # the first pays for fresh pages, which the save would not
                started = time.perf_counter()
                arrays = [variable.numpy() for variable in state.values()]
                seconds = time.perf_counter() - started
                del arrays
            copies.append(seconds)

            started = time.perf_counter()
            store.save(step, state, {}, keep=None)
            stall = time.perf_counter() - started
            while store.is_writing:
                tick = time.perf_counter()
                time.sleep(0.001)
                late = time.perf_counter() - tick
                stall += late if late > 0.01 else 0
            store.wait()
            stalls.append(stall)
            writes.append(time.perf_counter() - started)
    copy, stall, write = map(statistics.median, (copies, stalls, writes))
    print(f"copy {copy:.2f} s, stall {stall:.2f} s ({stall / copy:.2f}x), whole save {write:.1f} s")


if __name__ == "__main__":
    main()
