"""Two machines for a test: each has its own network namespace and host name, and one link joins them.

The namespaces have no other link, so no packet can leave them, and they vanish with their processes.
"""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests import nursery
from tests.ranks import BIN, Job, environment_for

NAMESPACES = ["--net", "--uts", "--mount"]
ADDRESSES = {"first": "192.0.2.1", "second": "192.0.2.2"}
DROP_ALL = """
table inet cut {
    chain input { type filter hook input priority 0; iifname "link0" drop; }
}
"""


def obstacle():
    """Why this machine can't make the hosts, if it can't."""
    missing = [tool for tool in ("unshare", "nsenter", "ip", "nft") if not shutil.which(tool)]
    if missing:
        return f"needs {' and '.join(missing)}, of util-linux, iproute2 and nftables"
    if subprocess.run(["unshare", *NAMESPACES, "nft", "list", "tables"], capture_output=True).returncode:
        return "needs the right to make network namespaces, which root has, and a kernel with nftables"
    return ""


class Host:
    def __init__(self):
        self.nursery = nursery.Nursery(environment_for(0, None), wrapper=["unshare", *NAMESPACES])
        self.pid = self.nursery.pid
        while any(self._shares(kind) for kind in ("net", "uts", "mnt")) or psutil.Process(self.pid).name() == "unshare":
            time.sleep(0.01)

    def _shares(self, kind):
        return os.readlink(f"/proc/{self.pid}/ns/{kind}") == os.readlink(f"/proc/self/ns/{kind}")

    def run(self, *command, input=None):
        subprocess.run(["nsenter", f"--target={self.pid}", *NAMESPACES, *command], input=input, text=True, check=True)

    def start(self, command, folder, environment, log, _fresh):
        program, *arguments = map(str, command)
        return nursery.Child(self.nursery, [str(BIN / program), *arguments], folder, environment, log)


class Hosts:
    def __init__(self):
        self.first, self.second = self.both = Host(), Host()
        self._ports = itertools.count(20_000)
        self._is_cut = False
        self._folder = tempfile.TemporaryDirectory()
        names = Path(self._folder.name, "hosts")
        names.write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in ADDRESSES.items()))
        other_end = ["peer", "name", "link0", "netns", str(self.second.pid)]
        self.first.run("ip", "link", "add", "link0", "type", "veth", *other_end)
        for host, (name, address) in zip(self.both, ADDRESSES.items()):
            host.run("hostname", name)
            host.run("mount", "--bind", names, "/etc/hosts")
            host.run("ip", "address", "add", f"{address}/24", "dev", "link0")
            for link in ("lo", "link0"):
                host.run("ip", "link", "set", link, "up")

    def launch(self, folders, *arguments, ranks_on_each=1, launcher="torchrun"):
        """One job, as a `Job` for each host. The first host has the store."""
        meeting = ["--nnodes=2", f"--nproc-per-node={ranks_on_each}", "--master-addr=first"]
        meeting.append(f"--master-port={next(self._ports)}")
        return [
            Job(folder, launcher, *meeting, f"--node-rank={number}", *arguments, name=name, start=host.start)
            for number, (name, host, folder) in enumerate(zip(ADDRESSES, self.both, folders))
        ]

    def cut_the_link(self):
        """Packets vanish, and no connection is told."""
        self._is_cut = True
        for host in self.both:
            host.run("nft", "--file", "-", input=DROP_ALL)

    def mend_the_link(self):
        if self._is_cut:
            self._is_cut = False
            for host in self.both:
                host.run("nft", "delete", "table", "inet", "cut")

    def close(self):
        for host in self.both:
            host.nursery.close()
        self._folder.cleanup()


def signal_all(job, number):
    """To a host's launcher and to all that it has started, as nearly at once as can be."""
    processes = [job.process, *job.descendants()]
    for each in (signal.SIGSTOP, number):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                process.send_signal(each)
