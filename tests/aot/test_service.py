"""The compile service, as a real process on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import gpudsl as gd
from gpudsl import aot
from gpudsl.aot import bundles, client, functions, wire
from gpudsl.testing.conformance.concurrency import PATIENCE_SECONDS, until
from gpudsl.testing.conformance.subject import value
from tests.aot import models
from tests.aot.test_functions import assert_as_traced
from tests.tools import script

pytestmark = pytest.mark.sweep
X = np.ones(3, np.float32)
PLAIN = {"target": "llvm", "arch": "aarch64" if os.uname().machine[:3] != "x86" else "x86-64"}
# Notes that it has begun, and then does what the file `mode` says.
HIPCC = """
[ "$1" = --version ] && echo "version 1" && exit
echo $$ >> {0}/begun
while [ "$(cat {0}/mode)" = hang ]; do sleep 0.05; done
[ "$(cat {0}/mode)" = crash ] && kill -KILL $PPID
echo code > kernels.hsaco
"""


class Server:
    def __init__(self, folder, *options):
        self.folder, self.options, self.port = folder, options, 0
        script(folder / "hipcc", HIPCC.format(folder))
        (folder / "begun").touch()
        self.mode("work")
        self.start()
        self.http = httpx.Client(base_url=self.url, timeout=100, trust_env=False)

    def start(self):
        variables = {
            "GPUDSL_CACHE_DIR": str(self.folder / "cache"),
            "GPUDSL_CACHE_BYTES": "",
            "GPUDSL_HIPCC": str(self.folder / "hipcc"),
        }
        command = [sys.executable, "-m", "gpudsl", "serve", f"--port={self.port}", *self.options]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | variables
        )
        self.url = self.process.stdout.readline().split()[-1]
        self.port = int(self.url.rpartition(":")[2])

    def stop(self, how="terminate"):
        getattr(self.process, how)()
        self.process.wait(PATIENCE_SECONDS)
        self.process.stdout.close()

    def mode(self, mode):
        (self.folder / "next").write_text(mode)
        (self.folder / "next").replace(self.folder / "mode")  # So it is never read half written.

    def begun(self, count):
        until(lambda: len((self.folder / "begun").read_text().split()) >= count)
        return int((self.folder / "begun").read_text().split()[-1])

    def post(self, path, f=gd.exp, **fields):
        function = json.loads(value(aot.serialize(f, X)))
        return self.http.post(path, json={"function": function, **PLAIN, **fields})

    def hip(self, f, path="/jobs"):
        return self.post(path, f, target="hip", arch="gfx90a")

    def ended(self, job):
        return self.http.get(f"/jobs/{job.json()['id']}", params={"wait": 60}).json()


def is_gone(process):
    with contextlib.suppress(ProcessLookupError):
        return bool(os.kill(process, 0))
    return True


@pytest.fixture
def serve(tmp_path):
    servers = []
    yield lambda *options: servers.append(Server(tmp_path, *options)) or servers[0]
    servers[0].mode("work")
    servers[0].http.close()
    servers[0].stop()


def test_every_endpoint(serve):
    server = serve()
    first, again = server.post("/compile"), server.post("/compile")
    assert [x.headers["x-cache"] for x in (first, again)] == ["miss", "hit"]
    assert first.content == again.content == bytes(value(gd.build(gd.exp, X, **PLAIN)))
    server.mode("hang")
    unfinished = f"/jobs/{server.hip(gd.sin).json()['id']}"
    assert server.http.get(f"{unfinished}/bundle").status_code == 409
    server.mode("work")
    assert server.http.get(unfinished, params={"wait": 60}).json()["state"] == "done"
    server.http.delete(unfinished)
    job = server.post("/jobs", gd.sin)
    path = f"/jobs/{job.json()['id']}"
    assert job.status_code == 202
    assert server.ended(job)["state"] == "done"
    made = value(gd.load(bundles.parse(server.http.get(f"{path}/bundle").content)))
    np.testing.assert_allclose(value(made(X)), np.sin(X), rtol=1e-6)
    assert [server.http.request(x, path).status_code for x in ("DELETE", "GET", "DELETE")] == [
        204,
        404,
        404,
    ]
    targets = server.http.get("/capabilities").json()["targets"]
    assert (targets["hip"]["toolchains"], "apple9" in targets["metal"]["architectures"]) == (
        {"hipcc": "1"},
        True,
    )
    assert server.http.get("/status").json().items() >= {"hit": 1, "miss": 3, "jobs": 0}.items()
    assert len(server.http.get("/openapi.json").json()["paths"]) == 6
    assert "swagger" in server.http.get("/docs").text
    assert server.http.get("/status", headers={"Host": "gpudsl.invalid"}).status_code == 403

    options = {**PLAIN, "service": server.url}
    bundle = value(gd.build(models.everything, *models.arguments(), **options))
    assert bytes(bundle) == bytes(value(gd.build(models.everything, *models.arguments(), **PLAIN)))
    assert_as_traced(value(value(gd.load(bundle))(*models.arguments())))
    error = gd.build(lambda x: x * 2, np.ones(3), target="metal", service=server.url).failure()
    assert (type(error), __file__ in error.where) == (gd.Unsupported, True)


def test_entries_and_lengths_are_one_job_and_their_arrays_stay_at_home(serve):
    server = serve(f"--max-request-bytes={models.TABLE.nbytes // 4}")
    bundle = value(gd.build(*models.ENTRIES, **PLAIN, service=server.url))
    assert bytes(bundle) == bytes(value(gd.build(*models.ENTRIES, **PLAIN)))
    assert server.http.get("/status").json()["miss"] == 1

    def widens(x):
        return x.astype(gd.float64) if len(x) == 3 else x

    spec = gd.Spec(gd.Dim("n", range(1, 5)), gd.float32)
    there, here = (gd.build(widens, spec, target="metal", service=x) for x in (server.url, None))
    assert (there, there.failure().where) == (here, here.failure().where)
    assert there.failure().message.startswith("widens with n=3: ")

    function = functions.read(value(aot.serialize(gd.exp, X)))
    (good,) = wire.encode_functions([function])
    (wrong,) = wire.encode_functions([function._replace(inputs=(7,))])
    for listed, status in [([], 400), (["?"], 400), ([1], 400), (["AAAA"], 422), ([wrong], 422)]:
        answer = server.http.post("/compile", json={"functions": listed, **PLAIN})
        assert (answer.status_code, answer.json()["kind"]) == (status, "InvalidArgument")
    assert server.http.post("/compile", json={"functions": [""] * 1025, **PLAIN}).status_code == 400
    assert server.post("/compile", functions=[good]).status_code == 400
    answer = server.http.post("/compile", json={"functions": [good, good], **PLAIN})
    assert list(value(gd.load(bundles.parse(answer.content)))) == ["f0", "f1"]


def test_tokens_and_bad_requests(serve, monkeypatch, tmp_path):
    server = serve("--token=secret", "--max-request-bytes=9000")
    for token in ("", "wrong"):
        monkeypatch.setenv("GPUDSL_SERVICE_TOKEN", token)
        assert "token" in gd.build(gd.exp, X, **PLAIN, service=server.url).failure().message
    assert {server.http.get(x).status_code for x in ("/status", "/capabilities", "/jobs/1")} == {
        401
    }
    server.http.headers["Authorization"] = "Bearer secret"
    for fields in [
        {"flags": "-O0"},
        {"arch": "../x"},
        {"target": ["llvm"]},
        {"function": "int x;"},
        {"arch": None},
    ]:
        assert server.post("/compile", **fields).json()["kind"] == "InvalidArgument"
    headers = {"Content-Type": "application/json"}
    bodies = [b"{", b"[" * 8000, b" " * 9001, iter([b" " * 5000] * 2)]
    codes = [server.http.post("/jobs", content=x, headers=headers).status_code for x in bodies]
    assert (codes, server.http.post("/jobs", content=b"{}").status_code) == (
        [400, 400, 413, 413],
        415,
    )
    monkeypatch.setenv("GPUDSL_SERVICE_TOKEN", "secret")
    assert (
        "at most 9,000" in gd.build(*models.ENTRIES, **PLAIN, service=server.url).failure().message
    )
    line = (
        f"-m gpudsl build gpudsl:exp --spec float32[3] --target metal --service {server.url} -o m"
    )
    subprocess.run([sys.executable, *line.split()], cwd=tmp_path, check=True)
    assert bundles.read(tmp_path / "m").manifest["arch"] == "apple7"


def test_fifty_clients_lose_no_job_and_compile_each_thing_once(serve):
    server = serve("--workers=2", "--queue=3")

    def built(number):
        x = np.full(1 + number % 10, 2, np.float32)
        bundle = value(gd.build(lambda y: y * (x + number), x, **PLAIN, service=server.url))
        return value(value(gd.load(bundle))(x)).tolist()

    with ThreadPoolExecutor(50) as pool:
        assert list(pool.map(built, range(50))) == [[4 + 2 * n] * (1 + n % 10) for n in range(50)]
    status = server.http.get("/status").json()
    assert (status["miss"], status["hit"] + status["joined"], status["failed"]) == (10, 40, 0)


def test_a_hung_or_crashed_compiler_holds_up_no_other_job_and_all_is_bounded(serve):
    server = serve("--workers=2", "--queue=0", "--max-jobs=4")
    server.mode("hang")
    hung, same = server.hip(gd.exp), server.hip(gd.exp)
    compiler = server.begun(1)
    assert (same.json()["cache"], server.post("/compile").status_code) == ("joined", 200)
    cancelled = server.hip(gd.sin)
    full = server.hip(gd.cos)
    assert (full.status_code, "queue is full" in full.text) == (429, True)
    third, too_many = server.hip(gd.exp), server.hip(gd.exp)
    assert (third.status_code, too_many.status_code) == (202, 429)
    other = server.begun(2)
    server.http.delete(f"/jobs/{cancelled.json()['id']}")
    until(lambda: is_gone(other))
    assert not is_gone(compiler)
    server.mode("crash")
    assert all("crashed" in server.ended(x)["error"]["message"] for x in (hung, same, third))
    server.mode("work")
    assert server.hip(gd.exp, "/compile").status_code == 200


def test_a_compiler_that_outlasts_the_timeout_is_ended(serve):
    """On a slow machine a job may run out of time before its compiler starts, so it retries."""
    server = serve("--workers=1", "--timeout=8")
    server.mode("hang")

    def hang():
        assert "8 seconds" in server.ended(server.hip(gd.exp))["error"]["message"]
        return (server.folder / "begun").read_text()

    compiler = int(until(hang))
    until(lambda: is_gone(compiler))
    server.mode("work")
    until(lambda: server.hip(gd.exp, "/compile").status_code == 200)


def test_a_kill_in_mid_compile_loses_nothing(serve, monkeypatch):
    monkeypatch.setattr(client, "_BACKOFF", [0.5] * 240)
    server = serve()
    before = server.post("/compile").content
    server.mode("hang")
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(gd.build, gd.exp, X, target="hip", arch="gfx90a", service=server.url)
        server.begun(1)
        server.stop("kill")
        server.mode("work")
        server.start()
        assert value(building.result(PATIENCE_SECONDS)).files["binaries/kernels.hsaco"] == b"code\n"
    after = server.post("/compile")
    assert (after.headers["x-cache"], after.content) == ("hit", before)


def test_a_service_that_is_down_or_silent(monkeypatch):
    monkeypatch.setattr(client, "_BACKOFF", [0.01] * 3)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        options = {**PLAIN, "service": f"http://127.0.0.1:{ours.getsockname()[1]}"}
        assert isinstance(gd.build(gd.exp, X, **options).failure(), gd.DeviceUnavailable)
        ours.listen()
        # A slow client may use up its time before it has asked.
        until(lambda: "timed out" in gd.build(gd.exp, X, **options, timeout=0.3).failure().message)
    assert "http or https" in gd.build(gd.exp, X, **PLAIN, service="here").failure().message
