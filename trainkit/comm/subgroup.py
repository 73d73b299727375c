"""`Subgroup`: the ranks of a process group that the program has made, such as its data-parallel group.

Only the members ever call it, so it can't be set up by the whole job. Its connections on gloo are made in its first
handshake. GPU tensors travel on the process group's own NCCL, once a handshake has shown that all members have launched
equally many collectives there.
"""

import torch.distributed as dist

from trainkit import compat
from trainkit.comm import network
from trainkit.comm.group import Group
from trainkit.comm.trace import Wait, hashed
from trainkit.errors import name_ranks


class Subgroup(Group):
    def __init__(self, everyone: Group, torch_group: dist.ProcessGroup, store: dist.Store) -> None:
        super().__init__(torch_group.rank(), torch_group.size(), everyone.device, torch_group)
        self.members = dist.get_process_group_ranks(torch_group)
        self.label = f" in the group of {name_ranks(self.members)}"
        name = f"trainkit {torch_group.group_name} {hashed(str(self.members))}"
        generation = store.add(f"{name}/generation/{self.rank}", 1)  # a later group may get the same name
        self._store = dist.PrefixStore(f"{name}/{generation}", store)
        self.trace = everyone.trace
        self.handshakes = self.trace.channel(name, self.members)
        if self.size > 1 and compat.uses_nccl(torch_group):
            self._nccl = torch_group
            self._their_nccl = compat.nccl_backend(torch_group)

    def waits(self) -> list[Wait]:
        """Name each member that must begin this handshake, since one that has never called has no such channel."""
        return [Wait(self.handshakes.name, self.handshakes.length, member) for member in self.members]

    def _connect_in_a_handshake(self) -> None:
        self._listen()
        # Or a member would seem unable to connect to another, which is only waiting for a third.
        self._store.wait([f"address/{rank}" for rank in range(self.size)], network.FOREVER)
        self._greet_partners()
