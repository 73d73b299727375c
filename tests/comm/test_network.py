"""Which ranks connect, and what the job says where they can't."""

import re
import shutil
import subprocess
import time

import pytest

from tests.ranks import BIN, Job, torchrun

pytestmark = pytest.mark.slow
PRIVATE_NETWORK = ["unshare", "--map-root-user", "--net", "--mount", "--uts"]
# Two hosts that exist only inside this script's own namespaces. Each runs one rank.
TWO_HOSTS = """
set -e
mount -t tmpfs none /run
ip netns add second
ip link add link0 type veth peer name link1 netns second
ip address add 192.0.2.1/24 dev link0
ip -n second address add 192.0.2.2/24 dev link1
for link in lo link0; do ip link set $link up; done
for link in lo link1; do ip -n second link set $link up; done
hostname localhost
export WORLD_SIZE=2 MASTER_ADDR=192.0.2.1 MASTER_PORT=29500
RANK=1 {second} ip netns exec second {python} -m tests.monitor.own_loops meet &
RANK=0 {first} {python} -m tests.monitor.own_loops meet || code=$?
wait $! && exit ${{code:-0}}
"""


def test_a_pair_of_ranks_connects_when_it_first_talks(tmp_path):
    """Of its five peers, a rank exchanges frames with those 1, 2 and 4 away, which leaves out the one opposite."""
    job = torchrun(tmp_path, 6, "-m", "tests.monitor.own_loops", "count_connections").finish()
    assert job.code == 0 and "connections {(4, 5)}" in job.output, job.output


def on_two_hosts(folder, first="", second=""):
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.call([*PRIVATE_NETWORK, "true"]):
        pytest.skip("needs iproute2, and the right to make a network namespace")
    script = TWO_HOSTS.format(python=BIN / "python", first=first, second=second)
    return Job(folder, shutil.which("unshare"), *PRIVATE_NETWORK[1:], "bash", "-c", script).finish(90)


def test_hosts_whose_names_resolve_to_loopback(tmp_path):
    began = time.time()
    job = on_two_hosts(tmp_path)
    message = r"rank \d on host localhost at \S+ can't connect to rank \d on host localhost at (127.0.0.1|::1):\d+.\n"
    assert job.code != 0 and len(re.findall(message + "Set GLOO_SOCKET_IFNAME", job.output)) == 1, job.output
    assert job.ended - began < 45


def test_the_remedy_works_and_a_wrong_interface_is_named(tmp_path):
    job = on_two_hosts(tmp_path, "GLOO_SOCKET_IFNAME=link0", "GLOO_SOCKET_IFNAME=link1")
    assert job.code == 0 and job.output.count("met [0, 1]") == 2, job.output
    job = on_two_hosts(tmp_path, "GLOO_SOCKET_IFNAME=link0", "GLOO_SOCKET_IFNAME=link0")
    message = r"rank 1 on host localhost can't join the network: .*link0\nSet GLOO_SOCKET_IFNAME"
    assert job.code != 0 and re.search(message, job.output), job.output
