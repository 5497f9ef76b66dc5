"""Drops the peers that cannot be the fastest, so that only the others are timed at length."""

import timeit

from pycsx.evaluation.timing import sample_durations

_MAX_PEER_COUNT, _MAX_SLOWDOWN = 3, 1.25
_WARM_UP_SECONDS, _MIN_SAMPLE_SECONDS = 1.0, 0.02


def select_fastest_peers(peers):
    """Peers that compile on their first call must have been called."""
    seconds = {}
    for name, call in peers.items():
        seconds[name] = timeit.timeit(call, number=1)
        if seconds[name] < _WARM_UP_SECONDS:  # warm-up is negligible in a longer call
            seconds[name] = min(sample_durations(call, _MIN_SAMPLE_SECONDS))
    names = sorted(seconds, key=seconds.get)[:_MAX_PEER_COUNT]
    return {
        name: peers[name] for name in names if seconds[name] < _MAX_SLOWDOWN * seconds[names[0]]
    }
