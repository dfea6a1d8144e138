import threading

import pytest
import torch

from nanospark.devices import busy_cpu


def test_idle_threads_are_held_while_the_cpu_is_busy_and_released_when_it_is_quiet(monkeypatch):
    readings, holding, n_holding = iter([False, True, True, True, False, False]), set(), []
    has_started, is_over = threading.Event(), threading.Event()

    def hold(is_quiet):
        holding.add(threading.get_ident())
        has_started.set()
        is_quiet.wait()
        holding.remove(threading.get_ident())

    def is_busy(_):
        if len(n_holding) == 2:
            assert has_started.wait(20)
        n_holding.append(len(holding))
        if len(n_holding) == 6:
            is_over.set()
        return next(readings)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(busy_cpu, "hold_idle_threads", hold)
    monkeypatch.setattr(busy_cpu, "is_busy", is_busy)
    busy_cpu.watch(is_over)
    assert [count > 0 for count in n_holding] == [False, False, True, True, True, False]


@pytest.mark.parametrize(("share_waited", "expected"), [(0.05, False), (0.3, True)])
def test_it_is_busy_if_our_threads_wait_for_a_core(monkeypatch, share_waited, expected):
    monkeypatch.setattr(busy_cpu, "INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(busy_cpu, "seconds_waited", iter([7, 7 + 0.01 * share_waited]).__next__)
    assert busy_cpu.is_busy(threading.Event()) == expected


def test_a_users_own_openmp_setting_is_left_alone(monkeypatch):
    watched = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(busy_cpu, "watch", watched.append)
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    with busy_cpu.share_cpu_when_busy(True):
        assert not watched
    assert not watched
