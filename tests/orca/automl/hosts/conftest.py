"""A package of its own, so that its hosts are gone before the local context starts."""

from tests.hosts.conftest import hosts
from tests.hosts.test_ray_cluster import address

__all__ = ["address", "hosts"]
