"""A server on loopback that answers the Hub's client as the Hub would, and notes what was downloaded."""

import contextlib
import hashlib
import http.server
import re
import tempfile
import threading
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from huggingface_hub import constants

_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")


class StandInHub(http.server.ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.commits: dict[tuple[str, str], tuple[str, Path]] = {}
        """A commit and its files, by a repository's name and a revision."""
        self.requests: list[str] = []
        self.downloads: list[tuple[str, int]] = []
        """The path and the bytes of each file that was sent."""

    def publish(self, name: str, folder: Path, branch: str = "main") -> str:
        """Makes a folder a new commit of a repository, and returns that."""
        commit = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.commits[name, commit] = self.commits[name, branch] = commit, folder
        return commit

    @contextlib.contextmanager
    def serving(self) -> Iterator["StandInHub"]:
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        with self:
            try:
                yield self
            finally:
                self.shutdown()

    @contextlib.contextmanager
    def new_reader(self) -> Iterator[Path]:
        """Points this process's client here, with no token and an empty cache, which it gives."""
        self.requests, self.downloads = [], []
        with tempfile.TemporaryDirectory() as cache:
            settings = {
                "ENDPOINT": self.url,
                "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
                "HF_HUB_CACHE": cache,
                "HF_HUB_OFFLINE": False,
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
                "HF_HUB_DISABLE_TELEMETRY": True,
            }
            with mock.patch.multiple(constants, **settings):  # it reads the environment only when imported
                yield Path(cache)


class _Handler(http.server.BaseHTTPRequestHandler):
    server: StandInHub

    def do_HEAD(self) -> None:
        self._answer(with_body=False)

    def do_GET(self) -> None:
        self._answer(with_body=True)

    def log_message(self, *_: object) -> None:
        pass

    def _answer(self, with_body: bool) -> None:
        self.server.requests.append(self.path)
        match = _FILE.fullmatch(self.path)
        name, revision, path = map(urllib.parse.unquote, match.groups() if match else ("", "", ""))
        if (name, revision) not in self.server.commits:
            has_name = any(name == other for other, _ in self.server.commits)
            self._send(404, {"X-Error-Code": "RevisionNotFound" if has_name else "RepoNotFound"})
            return
        commit, folder = self.server.commits[name, revision]
        if not (folder / path).is_file():
            self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            return
        content = (folder / path).read_bytes()
        self._send(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, len(content))
        if with_body:
            self.server.downloads.append((path, len(content)))
            self.wfile.write(content)

    def _send(self, status: int, headers: dict[str, str], length: int = 0) -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(name, value)
        self.end_headers()
