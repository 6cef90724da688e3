"""The user's own calls of torch.distributed's object collectives check the group's secret."""

import pickle
from functools import partial

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d

from learn.pytorch.callbacks import Callback
from tests.learn.pytorch.workers import regression

SPEC = {
    "model": partial(nn.Linear, 3, 1),
    "optimizer": lambda model, config: torch.optim.SGD(model.parameters(), 0.1),
    "loss": nn.MSELoss,
}


def on_each(processes, function):
    class Call(Callback):
        def after_run(self, runner):
            runner.put("records", function(runner.rank))

    return [result.records for result in processes.fit(SPEC, regression(6), 6, callbacks=[Call()])]


def test_signed_objects_arrive_and_a_plain_pickle_is_not_unpickled(processes):
    def exchange(rank):
        dist.all_gather_object(ranks := [None] * 3, rank)
        if rank == 0:  # until this process joins its next group
            distributed_c10d._pickler = pickle.Pickler
        try:
            dist.broadcast_object_list(["unsigned" * 10], src=0)
        except pickle.UnpicklingError as error:
            return ranks, "no worker of this group has signed" in str(error)
        return ranks, None

    assert on_each(processes, exchange) == [([0, 1, 2], None), ([0, 1, 2], True), ([0, 1, 2], True)]


def test_the_store_listens_on_the_address_of_rank_0_alone(processes):
    def store_addresses(rank):
        port = distributed_c10d._get_default_store().underlying_store.port
        sockets = psutil.Process().net_connections()
        return [s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == port]

    assert on_each(processes, store_addresses) == [["127.0.0.1"], [], []]
