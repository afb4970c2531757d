"""Several hosts on one machine, each with its own address, host name and home.

They are network namespaces around a bridge that has a namespace too, so they reach each other and nothing
else. The rest of the file system is shared, as a cluster's storage is.

    with make_hosts(2, tmp_path) as hosts:
        processes = hosts.launch("train", "tiny", f"run_dir={tmp_path / 'run'}")
        hosts[1].disconnect()
        statuses = [process.wait(60) for process in processes]
"""

import contextlib
import itertools
import os
import secrets
import shutil
import subprocess
import sys

import pytest

SUBNET = "192.0.2"  # reserved for examples, and routed nowhere
_ENTER = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'
_NOT_INHERITED = {"JAX_COMPILATION_CACHE_DIR", "XDG_CACHE_HOME", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"}


class Host:
    def __init__(self, number, switch, folder):
        self.name, self.address = f"host{number}", f"{SUBNET}.{number + 1}"
        self.home, self.namespace = folder / self.name, f"{switch}-{number}"
        self.processes = []
        self._switch, self._hosts_file = switch, folder / "hosts"

    def start(self, *command, **environment):
        """Starts a command here. Signals to the returned process reach the command itself."""
        inherited = {name: value for name, value in os.environ.items() if name.upper() not in _NOT_INHERITED}
        enter = "ip", "netns", "exec", self.namespace, "unshare", "--uts", "--mount", "sh", "-c", _ENTER, "sh"
        with (self.home / "log").open("w") as log:
            process = subprocess.Popen(
                [*enter, self.name, self._hosts_file, *map(str, command)],
                env=inherited | {"HOME": str(self.home)} | environment,
                stdout=log,
                stderr=log,
            )
        self.processes.append(process)
        return process

    def log(self):
        """What the newest command has printed."""
        return (self.home / "log").read_text()

    def disconnect(self):
        """Its packets vanish in both directions, and nobody is told."""
        _ip(self._switch, f"link set {self.name} nomaster")

    def reconnect(self):
        _ip(self._switch, f"link set {self.name} master bridge0")


class Hosts(list):
    _ports = itertools.count(20_000)

    def launch(self, *arguments, **environment):
        """Starts `yalm ARGUMENTS` as one job, with a process and one CPU device on each host."""
        flags = f"--coordinator={self[0].name}:{next(self._ports)}", f"--processes={len(self)}"
        command = sys.executable, "-m", "yalm_jax", *arguments, *flags
        environment = {"JAX_NUM_CPU_DEVICES": "1"} | environment
        return [host.start(*command, f"--process-id={rank}", **environment) for rank, host in enumerate(self)]


@contextlib.contextmanager
def make_hosts(count, folder):
    """Yields `Hosts` with their homes in `folder`, or skips the test. Their processes die at the end."""
    if not all(map(shutil.which, ("ip", "unshare", "hostname"))):
        pytest.skip("several hosts need the commands ip, unshare and hostname")
    switch = f"yalm-{secrets.token_hex(4)}"
    hosts = Hosts(Host(number, switch, folder) for number in range(count))
    with contextlib.ExitStack() as stack:
        try:
            _add_namespace(switch, stack)
            _ip(switch, "link add bridge0 type bridge", "link set bridge0 up")
            for host in hosts:
                _add_namespace(host.namespace, stack)
                cable = f"link add {host.name} type veth peer name eth0 netns {host.namespace}"
                _ip(switch, cable, f"link set {host.name} master bridge0 up")
                _ip(
                    host.namespace,
                    f"addr add {host.address}/24 dev eth0",
                    "link set eth0 up",
                    "link set lo up",
                )
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.strip()}")
        for host in hosts:
            host.home.mkdir(parents=True)
            stack.callback(_kill, host.processes)
        names = "".join(f"{host.address} {host.name}\n" for host in hosts)
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        yield hosts


def _add_namespace(name, stack):
    subprocess.run(["ip", "netns", "add", name], capture_output=True, text=True, check=True)
    stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)


def _ip(namespace, *commands):
    command = ["ip", "-netns", namespace, "-batch", "-"]
    subprocess.run(command, input="\n".join(commands) + "\n", capture_output=True, text=True, check=True)


def _kill(processes):
    for process in processes:
        process.kill()
        process.wait()
