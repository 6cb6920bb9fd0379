"""A real S3 server (SeaweedFS) on loopback. `from s3_server import s3_uri` gives a test the fixture."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from paths import ROOT
from pyarrow import fs

KEY, SECRET = "tester", "not-a-real-secret"
READER_KEY = "reader"  # Has the same secret, and may not write.
BUCKET = "runs"

_ENVIRONMENT = ROOT / ".venv-s3"
_ENDPOINT = pytest.StashKey[str]()


@pytest.fixture
def s3_uri(request):
    """A fresh s3:// URI with its endpoint, region and credentials in it, so any process can open it."""
    stash = request.config.stash
    if _ENDPOINT not in stash:  # One server for the whole session.
        resources = ExitStack()
        request.config.add_cleanup(resources.close)
        stash[_ENDPOINT] = _start(resources)
    options = f"endpoint_override={stash[_ENDPOINT]}&scheme=http&region=us-east-1"
    return f"s3://{KEY}:{SECRET}@{BUCKET}/{secrets.token_hex(6)}?{options}"


def _weed():
    if found := shutil.which("weed") or shutil.which("weed", path=_ENVIRONMENT / "bin"):
        return found
    if not shutil.which("micromamba"):
        pytest.skip("needs SeaweedFS's `weed` on PATH, or micromamba to install it")
    install = ["micromamba", "create", "--yes", "--quiet", "--prefix", _ENVIRONMENT]
    subprocess.run([*install, "--channel", "conda-forge", "seaweedfs"], check=True, timeout=240)
    return _ENVIRONMENT / "bin" / "weed"


def _free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def _start(resources):
    home = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="weed-")))
    users = {KEY: ["Admin"], READER_KEY: ["Read", "List"]}
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
        for key, actions in users.items()
    ]
    (home / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    flags = {
        **ports,
        "dir": home,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 64,
        "volume.minFreeSpace": 0,
        "filer.localSocket": home / "filer.sock",
        "s3": "true",
        "s3.config": home / "s3.json",
        "s3.localSocket": home / "s3.sock",
        "s3.port.iceberg": 0,
    }
    log = resources.enter_context((home / "log").open("wb"))
    command = [_weed(), "server", *(f"-{flag}={value}" for flag, value in flags.items())]
    bare = {"HOME": str(home), "PATH": os.defpath}  # No real credentials, proxies or settings.
    server = subprocess.Popen(command, cwd=home, env=bare, stdout=log, stderr=log)
    resources.callback(server.wait, 30)
    resources.callback(server.kill)

    endpoint = f"127.0.0.1:{ports['s3.port']}"
    client = fs.S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        region="us-east-1",
        scheme="http",
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        try:
            client.create_dir(BUCKET)
            with client.open_output_stream(f"{BUCKET}/ready") as stream:
                stream.write(b"ready")
            return endpoint
        except OSError:
            time.sleep(0.2)  # It signals readiness in no other way.
    pytest.fail(f"SeaweedFS did not start:\n{(home / 'log').read_text()[-3000:]}")
