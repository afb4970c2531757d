"""A launch lists its whole history once, and what it remembers stays true."""

import os
import secrets

import pytest

from tests.bucket import point_clients
from tests.infer.conftest import RUN_SETTINGS
from tests.proxy import Proxy
from yalm_jax import storage
from yalm_jax.errors import StorageError
from yalm_jax.excp.format.steps import list_directories
from yalm_jax.excp.history import History


def add(folder, step, *items):
    for path in ("commit_success.txt", *(f"{item}/manifest" for item in items)):
        storage.write(f"{folder}/{step}/{path}", b"")


def contents(directories):
    return {step.name: step.files for step in directories}


@pytest.mark.quick
def test_a_listing_follows_saves_and_deletions_without_looking_into_the_history(tmp_path, monkeypatch):
    for step, items in {1: ["default"], 2: ["default"], 3: ["default"], 4: ["default", "exact"]}.items():
        add(tmp_path, step, *items)
    with History(str(tmp_path)).writing() as history:
        history.steps()
        storage.remove_tree(f"{tmp_path}/2")  # by hand
        history.drop_item("4", "exact")
        for step in ("3", "5"):
            storage.write(f"{(staged := history.staging(step, 'exact'))}/exact/manifest", b"")
            history.commit(step, staged, ["exact"], is_new=step == "5")

        def fail(*_, **__):
            raise StorageError("outage")

        for operation in ("children", "files"):
            with monkeypatch.context() as patch:
                patch.setattr(storage, operation, fail)
                with pytest.raises(StorageError):
                    history.steps()
        expected, looked, real = contents(list_directories(str(tmp_path))), [], storage.files
        monkeypatch.setattr(
            storage, "files", lambda path, depth: looked.append(path[-1]) or real(path, depth)
        )
        assert contents(history.steps().values()) == expected
        assert looked == ["3", "4", "5"]


@pytest.mark.xdist_group("s3")
def test_a_launch_lists_the_history_once(bucket, yalm, monkeypatch):
    name = secrets.token_hex(4)
    train = "train", "tiny", *RUN_SETTINGS, f"run_dir={bucket}/{name}", "checkpoint.keep_last=1"

    def whole_listings():
        listings = [line.partition("?")[2].split("&") for line in proxy.requests]
        return sum(f"prefix={name}/checkpoints/" in one and "delimiter=/" not in one for one in listings)

    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        point_clients(monkeypatch, "s3", proxy.url)
        yalm(*train, "stop_at=4")
        storage.write(f"{bucket}/{name}/checkpoints/6/exact/state.0", b"what a killed save leaves")
        proxy.requests.clear()
        assert "Resuming from step 4" in yalm(*train, "stop_at=8").err
        assert whole_listings() == 1
        assert contents(list_directories(f"{bucket}/{name}/checkpoints")).keys() == {"4", "8"}
