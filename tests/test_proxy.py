import functools
import http.client
import http.server
import threading

import pytest

from tests.proxy import Proxy


@pytest.fixture
def upstream(tmp_path):
    (tmp_path / "file").write_bytes(b"content")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_proxy_forwards_counts_and_fails(upstream):
    def ask(method):
        connection = http.client.HTTPConnection(proxy.url.removeprefix("http://"))
        connection.request(method, "/file")
        with connection.getresponse() as response:
            return response.status, response.read()

    with Proxy(upstream) as proxy:
        with proxy.answering(403, "GET", times=1):
            assert [ask("HEAD"), ask("GET")[0], ask("GET")] == [(200, b""), 403, (200, b"content")]
        with proxy.refusing(), pytest.raises(ConnectionRefusedError):
            ask("GET")
        assert ask("GET") == (200, b"content")
    assert (proxy.requests, proxy.failed) == (["HEAD /file", *["GET /file"] * 3], ["GET /file"])
