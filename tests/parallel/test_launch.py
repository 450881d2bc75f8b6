from unittest.mock import ANY

import pytest
import torch
import torch.distributed as dist

from tests.server.harness import wait_until
from tokenloom.parallel.launch import RankInfo, RankProcesses
from tokenloom.parallel.world import World


@pytest.mark.parametrize(("chosen", "used"), [("ib0", "ib0"), ("", "lo")])
def test_a_users_nccl_interface_is_kept(tmp_path, monkeypatch, capfd, fresh_processes, chosen, used):
    (tmp_path / "show_interface.py").write_text("import os; print(os.environ['NCCL_SOCKET_IFNAME'])")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", chosen)
    ranks = RankProcesses()
    ranks.start("show_interface", [], ranks.local_rank_infos(1))
    wait_until(ranks.exit_codes)
    ranks.stop()
    assert capfd.readouterr().out.startswith(used)


def test_nccl_groups_are_bound_to_the_ranks_card_and_gloo_groups_to_none(monkeypatch):
    made, card = [], torch.device("cuda", 3)
    monkeypatch.setattr(dist, "new_group", lambda *arguments, device_id: made.append((*arguments, device_id)))
    world = World(RankInfo(), card)
    world.groups([[1, 2]])
    world.groups([[1, 2]], "gloo")
    assert made == [([1, 2], ANY, "nccl", card), ([1, 2], ANY, "gloo", None)]
