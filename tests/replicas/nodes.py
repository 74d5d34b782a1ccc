"""A real Ray cluster of several nodes, all on loopback."""

import os
import shutil
import tempfile
from contextlib import contextmanager

import pytest

from tests.support import loopback

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # With this, Ray keeps to 127.0.0.1 on Linux too.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_enable_worker_prestart": "0",
    "RAY_enable_metrics_collection": "0",
}


class Nodes:
    def __init__(self, cluster):
        self._cluster = cluster
        self.address = cluster.address
        self.workers = []

    def add(self, **resources):
        self.workers.append(self._cluster.add_node(node_ip_address="127.0.0.1", **resources).node_id)
        return self.workers[-1]

    def kill(self, node_id):
        [node] = [node for node in self._cluster.worker_nodes if node.node_id == node_id]
        self._cluster.remove_node(node, allow_graceful=False)
        self.workers.remove(node_id)


@contextmanager
def running():
    """Its head has no CPUs, so replicas run only on the nodes that are added."""
    assert loopback.is_all_there_is(), "Ray may run only where there is just loopback; use `make test-ray`"
    folder = tempfile.mkdtemp(prefix="ray-")  # Short, because it holds Unix sockets.
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (QUIET | {"RAY_TMPDIR": folder, "PYTHONPATH": os.getcwd()}).items():  # noqa: PTH109
            patch.setenv(name, value)
        import ray
        from ray.cluster_utils import Cluster

        head = {"num_cpus": 0, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
            yield Nodes(cluster)
        finally:
            ray.shutdown()
            cluster.shutdown()
            shutil.rmtree(folder, ignore_errors=True)
