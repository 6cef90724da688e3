from tests.orca.data.storage.contract import *  # noqa: F403
