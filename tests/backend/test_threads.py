import threading
import time
import tracemalloc

import joblib
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from bayesview.backend.threads import get_thread_count, map_threads


def test_nested_map_threads_preserves_order():
    def build_row(row):
        return map_threads(lambda column: (row, column), range(row))

    assert map_threads(build_row, range(9)) == [[(row, column) for column in range(row)] for row in range(9)]


def test_nested_map_threads_stops_on_keyboard_interrupt():
    started_indices = []

    def run_task(index):
        time.sleep(0.002)
        started_indices.append(index)
        if index == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        map_threads(lambda index: map_threads(run_task, [index, -1]), range(10_000))
    assert len(started_indices) < 10_000


def test_nested_map_threads_releases_its_arguments():
    def sum_lengths(_):
        return sum(map_threads(len, np.ones((2, 500_000))))

    tracemalloc.start()
    assert map_threads(sum_lengths, range(100)) == [1_000_000] * 100
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8e6 * (4 + 2 * get_thread_count())


def test_joblib_configuration_sets_the_thread_count():
    with joblib.parallel_config(n_jobs=1):
        assert len(set(map_threads(lambda _: threading.get_ident(), range(50)))) == 1
    with joblib.parallel_config(n_jobs=3):
        barrier = threading.Barrier(3, timeout=30)
        assert sorted(map_threads(lambda _: barrier.wait(), range(3))) == [0, 1, 2]


def test_overlapping_calls_restore_the_blas_thread_count():
    second_started, first_finished = threading.Event(), threading.Event()

    def wait_in_second_call(_):
        second_started.set()
        assert first_finished.wait(30)

    second_call = threading.Thread(target=map_threads, args=(wait_in_second_call, range(2)))

    def start_second_call(index):
        if index == 0:
            second_call.start()
        assert second_started.wait(30)

    with threadpool_limits(2, "blas"):
        expected = threadpool_info()
        map_threads(start_second_call, range(2))
        first_finished.set()
        second_call.join()
        assert threadpool_info() == expected
