"""The short form of `make test-faults`."""

import pytest

from tests.fleet.faults import drill


@pytest.mark.soak
def test_killed_and_frozen_workers_lose_and_double_nothing(store, request, tmp_path):
    server = request.getfixturevalue("postgres") if store.startswith("postgresql:") else None
    figures = drill(store, server, tmp_path, seed=0, faults=12)
    assert min(figures[name] for name in ("turns", "events read", "tools run", "SIGKILL", "SIGSTOP")) > 0
