import os

import pytest
import s3fs

from tests.proxy import Proxy


def test_the_proxy_forwards_counts_and_fails(bucket):
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        client = s3fs.S3FileSystem(
            endpoint_url=proxy.url, config_kwargs={"retries": {"total_max_attempts": 1}}
        )
        client.retries, file = 1, f"{bucket}/proxied"
        client.pipe(file, b"content")
        assert (client.cat_file(file, start=1, end=4), client.size(file)) == (b"ont", 7)
        assert proxy.requests[:2] == ["PUT /checkpoints/proxied", "GET /checkpoints/proxied"]
        with proxy.answering(403, "PUT", times=1):
            assert client.cat_file(file) == b"content"
            with pytest.raises(PermissionError):
                client.pipe(file, b"refused")
            client.pipe(file, b"new")
        with proxy.refusing(), pytest.raises(Exception, match="Could not connect"):
            client.cat_file(file)
        assert (client.cat_file(file), proxy.failed) == (b"new", ["PUT /checkpoints/proxied"])
