"""Measures the duration and the peak memory of calls, on the CPU and on a GPU."""

import contextlib
import itertools
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator, Mapping

import torch

from pycsx._core.arguments import Device

type Call = Callable[[], object]

_ROUND_COUNT, _ROUND_SECONDS = 5, 0.06
_POLL_SECONDS, _MAX_POLL_COUNT = 0.01, 30
_REPETITION_SECONDS = 1.2  # slow calls get fewer rounds, but at least two
_SINGLE_CALL_SECONDS = 5.0
_MAX_REPEATED_RATIO = 5


def sample_durations(
    call: Call, seconds: float, device: Device = "cpu", min_count: int = 1
) -> list[float]:
    """Repeat `call` for `seconds` and at least `min_count` times, and return each duration."""
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
        call = _append_synchronization(call, device)
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < min_count or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return durations


def time_calls(calls: Mapping[str, Call], device: Device = "cpu") -> dict[str, float]:
    """Return each call's lowest median duration over several rounds, in seconds.

    The rounds alternate between the calls, so that clock drift affects all equally. The first
    call is the subject, and the others are its peers.
    """

    def time_round(name: str) -> float:
        _wait_until_idle()
        return statistics.median(sample_durations(calls[name], _ROUND_SECONDS, device))

    best = {name: time_round(name) for name in calls}
    subject, *peers = calls
    fastest = min(best[name] for name in peers or [subject])
    # Warm-up is negligible in a call of seconds, and cannot close a large gap to another peer.
    repeated = [
        name
        for name in calls
        if best[name] < _SINGLE_CALL_SECONDS
        and (name == subject or best[name] < _MAX_REPEATED_RATIO * fastest)
    ]
    slowest = max(best[subject], fastest)
    for _ in range(max(1, min(_ROUND_COUNT, int(_REPETITION_SECONDS / slowest)))):
        for name in repeated:
            best[name] = min(best[name], time_round(name))
    return best


def measure_peak_bytes(call: Call, device: Device = "cpu") -> int:
    """Return the peak size of the arrays that `call` allocates on `device`, with its result.

    On the CPU this is the sum of two peaks: that of torch's tensors, and that of NumPy's arrays
    and Python's objects. Memory that native code allocates for itself is not counted.
    """
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        baseline = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - baseline
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        python_peak = _measure_python_peak_bytes(call)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return python_peak + max(itertools.accumulate(changes, initial=0))


@contextlib.contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    """Set torch's thread count for the duration of the block."""
    previous = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def _wait_until_idle() -> None:
    """Wait for other libraries' threads to stop spinning, which OpenBLAS's do for about 0.1 s."""
    for _ in range(_MAX_POLL_COUNT):
        start = time.process_time()
        time.sleep(_POLL_SECONDS)
        if time.process_time() - start < _POLL_SECONDS / 4:
            return


def _measure_python_peak_bytes(call: Call) -> int:
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        baseline, _ = tracemalloc.get_traced_memory()
        call()
        return tracemalloc.get_traced_memory()[1] - baseline
    finally:
        if not was_tracing:
            tracemalloc.stop()


def _append_synchronization(call: Call, device: Device) -> Call:
    def call_and_synchronize() -> None:
        call()
        torch.cuda.synchronize(device)

    return call_and_synchronize
