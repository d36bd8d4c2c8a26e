"""The benchmark's CPython target. `src/units.rs` explains the method and the output."""

import os
import sys
import time
from pathlib import Path

BLOCK = 64


def fibonacci(n: int) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def unit() -> int:
    return fibonacci(8) + len(sorted({str(key): key * 2.5 for key in range(40)}))


def recorder_time() -> float:
    tasks = Path(f"/proc/{os.getppid()}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def measure(seconds: float) -> tuple[float, float]:
    taken, needed, now = 0.0, 0.0, time.perf_counter()
    while taken < seconds:
        times = []
        for _ in range(BLOCK):
            unit()
            before, now = now, time.perf_counter()
            times.append(now - before)
        taken += sum(times)
        needed += sorted(times)[BLOCK // 2] * BLOCK
    return taken, needed


measure(0.2)
start = recorder_time()
print(*measure(float(sys.argv[1])), recorder_time() - start)
