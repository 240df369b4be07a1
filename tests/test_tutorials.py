"""Each tutorial's script runs, and gives what its page says."""

import contextlib
import http.client
import json
import math
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
import uvicorn
from PIL import Image
from safetensors.numpy import load_file

import gpudsl as gd
from gpudsl.base import cancellation
from gpudsl.testing import Faulty, Recording
from gpudsl.testing.conformance.concurrency import PATIENCE_SECONDS, until
from gpudsl.testing.doubles import Proxy
from tests.effects.pipelines import workers
from tests.tools import require
from tutorials import embeddings, heat, neighbours, seismic, server

ROOT = Path(__file__).parents[1]


def run(name, *arguments, folder=None):
    command = [sys.executable, ROOT / f"tutorials/{name}.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder)


@pytest.mark.parametrize(
    ("mode", "size"), [(None, (512, 512)), ("L", (700, 400)), ("RGBA", (1, 1))]
)
def test_quickstart(tmp_path, mode, size):
    given, output = [], tmp_path / "out.png"
    if mode:
        given.append(tmp_path / "in.png")
        Image.linear_gradient("L").resize(size).convert(mode).save(given[0])
    done = run("quickstart", *given, "--colours", 5, "--rounds", 2, "--output", output)
    assert done.returncode == 0, done.stderr
    assert "agree bit for bit" in done.stdout
    with Image.open(output) as picture:
        assert picture.size == size
        colours = np.unique(np.asarray(picture).reshape(-1, 3), axis=0)
    assert len(colours) == min(5, size[0])


def test_quickstart_refuses_what_is_not_a_picture(tmp_path):
    for path in (tmp_path / "missing.png", ROOT / "README.md"):
        done = run("quickstart", path)
        assert done.returncode == 1
        assert done.stderr.startswith(f"cannot read {path}")


def test_mandelbrot(tmp_path):
    output = tmp_path / "set.png"
    done = run("mandelbrot", "--width=64", "--output", output)
    assert done.returncode == 0, done.stderr
    with Image.open(output) as picture:
        inside = ~np.asarray(picture).any(axis=-1)
    assert inside.shape == (48, 64)
    assert inside.sum() * 0.05**2 == pytest.approx(1.507, rel=0.1)  # The set's area.


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("photograph", "equalised  is within"),
        ("heat", "0.2127"),
        pytest.param("fitting", "6: diffusivity 0.169", marks=pytest.mark.sweep),
        pytest.param("deblur", "restored: 27.5 dB", marks=pytest.mark.sweep),
        ("seismic", "1978 m/s and 592 m"),
    ],
)
def test_a_script_gives_its_result_and_its_picture(name, said, tmp_path):
    done = run(name, folder=tmp_path)
    assert (done.returncode, said in done.stdout) == (0, True), done.stdout + done.stderr
    assert (tmp_path / f"{name}.png").exists()


@pytest.mark.sweep
def test_the_digits_are_learnt_without_jax(tmp_path):
    (tmp_path / "jax.py").write_text("raise ImportError('hidden')")
    path = str(ROOT / "tutorials/digits.py")
    script = f"import runpy; runpy.run_path({path!r}, run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.splitlines()[-1].split()[0]) >= 290
    assert (tmp_path / "digits.png").exists()


def test_heat_is_what_numpy_gives():
    u = heat.plate(40).astype(np.float64)
    for _ in range(heat.STEPS):
        u[1:-1, 1:-1] = (
            u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] + u[1:-1, 1:-1]
        ) / 5
    np.testing.assert_allclose(heat.simulate(heat.plate(40), heat.STEPS).unwrap(), u, atol=1e-5)


@pytest.mark.parametrize(("speed", "depth"), [(2500, 750), (1800, 500)])
def test_the_seismic_record_gives_the_speed_and_the_depth(speed, depth):
    layers, pulse = seismic.ground(speed, 1.4 * speed, depth), seismic.ricker(seismic.STEPS)
    _, record = seismic.shoot(layers, seismic.sponge(), pulse).unwrap()
    assert seismic.survey(record) == pytest.approx((speed, depth), rel=0.02)


def test_the_seismic_border_absorbs_and_no_pass_copies_a_field():
    arguments = seismic.ground(3000, 3000, 0), seismic.sponge(), seismic.ricker(seismic.STEPS)
    field, record = seismic.shoot(*arguments).unwrap()
    assert abs(field).max() < 0.05 * abs(record[:, -1]).max()
    kernels = gd.explain(seismic.shoot, *arguments, on="llvm").unwrap().kernels
    assert [x.copy for x in kernels if x.within and x.copy] == []
    assert sum(x.summary.startswith("[200, 300]") for x in kernels if x.within) == 1


@pytest.fixture(scope="module")
def model():
    """The model's folder, and what sentence-transformers gives for some sentences."""
    try:
        names = ("config.json", "tokenizer.json", "model.safetensors")
        (folder,) = {Path(embeddings.hf_hub_download(embeddings.MODEL, x)).parent for x in names}
    except OSError as error:
        require(False, f"{embeddings.MODEL} cannot be downloaded: {error}")
    reference = json.loads((ROOT / "tests/minilm.json").read_text())["embeddings"]
    return str(folder), list(reference), np.float32(list(reference.values()))


@pytest.mark.sweep
def test_embeddings_match_the_reference_in_any_batch_with_resident_weights(model):
    (folder, sentences, expected), on = model, Recording("llvm")
    embed = embeddings.Embedder(folder, on)
    on.effects.clear()
    for batch in (1, 4, 32):
        np.testing.assert_allclose(embed(sentences, batch), expected, rtol=0, atol=1e-4)
    assert sum(each.nbytes for each in on.effects if each.kind == "upload") < 20_000
    tokens = embed.tokens(sentences[:1])
    gd.testing.assert_agrees(embed.encode.program(embed.weights, *tokens, *embed.sizes))


@pytest.mark.sweep
@pytest.mark.parametrize("interpreter", ["cuda-sim", "metal-sim", "opencl"], indirect=True)
def test_a_short_sentence_on_each_gpu(model, interpreter):
    folder, sentences, expected = model
    got = embeddings.Embedder(folder, interpreter)(sentences[:1])
    np.testing.assert_allclose(got, expected[:1], rtol=0, atol=1e-4)


@pytest.mark.sweep
def test_the_search(model, tmp_path):
    lines = run("embeddings", "--output", tmp_path / "cosines.png").stdout.splitlines()
    best = [line.split(maxsplit=1)[1] for line in lines[1::3]]
    assert best == [embeddings.DOCUMENTS[at] for at in (0, 2, 5, 7)]
    assert run("embeddings", "--model", tmp_path).stderr.startswith("cannot start")


@pytest.mark.sweep
def test_the_neighbours_of_a_word_within_a_tenth_of_the_table(model, tmp_path):
    table = load_file(Path(model[0], "model.safetensors"))[neighbours.TABLE]
    tokenizer = embeddings.Tokenizer.from_file(str(Path(model[0], "tokenizer.json")))
    cosines = table @ table[tokenizer.token_to_id("violin")] / np.linalg.norm(table, axis=1)
    expected = " ".join(map(tokenizer.id_to_token, np.argsort(-cosines)[1:6]))
    done = run("neighbours", "Violin")
    assert done.stdout == f"46,881,792 bytes searched within 4,500,000\nViolin: {expected}\n"
    assert "100%" in done.stderr
    for arguments, words in [
        (["xyzzy"], "not in the model's vocabulary"),
        (["--limit=100"], "memory_limit is 100"),
        (["--model", tmp_path], "cannot start"),
    ]:
        done = run("neighbours", *arguments)
        assert (done.returncode, words in done.stderr) == (1, True), done.stderr


def test_the_search_of_a_stream_survives_a_failed_upload_and_leaks_after_no_fault():
    table = np.random.default_rng(0).standard_normal((50, 8), np.float32)
    table[7] = 0
    program = neighbours.search(neighbours.chunks(table.__getitem__, 50, 20), table[[3, 45]], 2)
    _, rows = gd.run(program, Faulty("llvm", "upload")).unwrap()
    assert rows[:, 0].tolist() == [3, 45]
    assert 7 not in rows
    assert gd.testing.fault_sweep(program, "llvm")


class Gated(Proxy):
    """While it is shut, a launch that has a deadline waits, as a kernel that is too slow would."""

    is_shut = False

    def _before(self, effect):
        scope = cancellation.SCOPE.get()
        while effect.kind == "launch" and self.is_shut and scope.deadline < math.inf:
            cancellation.sleep(0.01)


@contextlib.contextmanager
def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none"))
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        try:
            until(lambda: running.started)
            yield listener.getsockname()
        finally:
            running.should_exit = True
            thread.join()


def ask(address, path, **parameters):
    connection = http.client.HTTPConnection(*address, timeout=PATIENCE_SECONDS)
    connection.request("GET", f"{path}?{urlencode(parameters)}")
    return connection


def reply(connection):
    with contextlib.closing(connection):
        return json.load(connection.getresponse())


@pytest.mark.sweep
def test_the_server_with_fifty_clients_of_which_some_hang_up(model):
    on, best = Gated("llvm"), [embeddings.DOCUMENTS[at] for at in (0, 2, 5, 7)]
    indexes = server.indexes(model[0], embeddings.DOCUMENTS, on)
    on.is_shut = True
    with serving(server.application(*indexes, 600, on)) as address:
        try:
            clients = [ask(address, "/search", query=embeddings.QUERIES[k % 4]) for k in range(50)]
            until(lambda: reply(ask(address, "/running")) == 50)
            for client in clients[32:]:
                client.close()
            until(lambda: reply(ask(address, "/running")) == 32)
        finally:
            on.is_shut = False
        found = [(x["document"], x["layers"]) for x in map(reply, clients[:32])]
        assert found == [(document, 6) for document in best] * 8
        assert reply(ask(address, "/running")) == 0
        assert reply(ask(address, "/search", query="long " * 999))["layers"] == 6
    on.is_shut = True
    with serving(server.application(*indexes, 0.05, on)) as address:
        clients = [ask(address, "/search", query="a train to Vienna") for _ in range(50)]
        assert {(x["document"], x["layers"]) for x in map(reply, clients)} == {(best[1], 0)}
    with serving(
        server.application(*indexes, 600, Faulty("llvm", "upload", times=None))
    ) as address:
        assert "failed on cue" in reply(ask(address, "/search", query=""))["detail"]
    assert not workers()
