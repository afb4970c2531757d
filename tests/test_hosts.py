import sys

from tests.hosts import make_hosts

SERVER = "import socket, time; server = socket.create_server(('', 7000)); time.sleep(120)"
CLIENT = """
import pathlib, socket, sys, time
for _ in range(int(sys.argv[1])):
    try:
        address = socket.create_connection(("host0", 7000), 0.5).getsockname()[0]
        sys.exit(print(socket.gethostname(), address, pathlib.Path.home().name))
    except OSError:
        time.sleep(0.1)
sys.exit(1)
"""


def test_hosts_are_apart_and_can_be_cut_off(tmp_path):
    with make_hosts(2, tmp_path) as (first, second):
        server = first.start(sys.executable, "-c", SERVER)

        def connects(tries):
            return second.start(sys.executable, "-c", CLIENT, tries).wait(120) == 0

        assert connects(100)
        assert second.log().split() == ["host1", second.address, "host1"]
        second.disconnect()
        assert not connects(1)
        second.reconnect()
        assert connects(100)
    assert server.poll() == -9
