"""A real S3 server, MinIO, on loopback."""

import os
import shutil
import socket
import subprocess
from importlib.util import find_spec

import pytest

from dinotrain.utils import storage
from tests.support.processes import wait_until

needs_server = pytest.mark.skipif(
    not (shutil.which("minio") and find_spec("s3fs")),
    reason="needs the remote extra, and MinIO: micromamba install -c conda-forge minio-server",
)
URL = "s3://bucket/runs/a b"
NAME = "runs/a b"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        (folder / "data/bucket").mkdir(parents=True)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "dinotrain",
            "AWS_SECRET_ACCESS_KEY": "only-for-tests",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        settings = {"MINIO_ROOT_USER": "dinotrain", "MINIO_ROOT_PASSWORD": "only-for-tests", "HOME": str(self.folder)}
        settings |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
        command = ["minio", "server", "--quiet", f"--address=127.0.0.1:{self.port}", self.folder / "data"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)
        wait_until(self._listens, "MinIO", 60)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def names(self, folder):
        return set(storage.Store(f"s3://bucket/{folder}").listing())

    def whole_steps(self, folder):
        return sorted(int(name[5:13]) for name in self.names(f"{folder}/checkpoints") if "checkpoint.json" in name)

    def _listens(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))
