"""These tests have their own package, so that the hosts end before the local context starts."""

from tests.hosts.conftest import hosts
from tests.hosts.test_ray_cluster import address

__all__ = ["address", "hosts"]
