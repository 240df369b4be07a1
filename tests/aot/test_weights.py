"""A bundle's arrays: copied once to build, stored once, and mapped to run."""

import dataclasses
import io
import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.aot import archives, bundles
from gpudsl.testing.conformance.subject import value

W = np.random.default_rng(0).standard_normal((256, 128), np.float32)
X = np.ones((2, 256), np.float32)
ROWS = gd.Spec((gd.Dim("rows", [1, 2, 3]), 256), gd.float32)


def arrays_in(bundle):
    return [bundle.files[name] for name in bundle.files if name.startswith("arrays/")]


def peak_bytes(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def data():
    return bytes(value(gd.build(lambda x: x @ W, ROWS, target="llvm")))


@pytest.fixture
def path(data, tmp_path):
    (path := tmp_path / "model.gpudsl").write_bytes(data)
    os.utime(path, (0, 0))  # So that any write changes its time.
    return path


def assert_right(result):
    np.testing.assert_allclose(value(result), X @ W, atol=1e-4)


@dataclasses.dataclass
class Quantised:
    codes: object
    scales: object


def test_equal_arrays_are_stored_once_however_they_are_held():
    codes, scales = (W * 20).astype(np.int8), np.float16([0.5] * 128)
    resident = Quantised(**value(gd.run(gd.upload({"codes": codes, "scales": scales}), "llvm")))
    forms = W, W.copy(), gd.asarray(W), gd.asarray(W, copy=False), np.repeat(W, 2, axis=1)[:, ::2]

    def f(x):
        y = sum(x @ w for w in forms) + x @ (resident.codes * resident.scales) + x @ codes
        return y @ W.T + W.reshape(-1, 256)[:1].astype(np.float16)

    bundle = value(gd.build(f, ROWS, target="llvm"))
    stored = W, codes, scales, W.ravel()[:256].astype(np.float16)
    assert sorted(arrays_in(bundle)) == sorted(x.tobytes() for x in stored)
    np.testing.assert_allclose(
        value(value(gd.load(bundle))(X)), value(gd.jit(f, on="cpu")(X)), rtol=1e-4, atol=0.5
    )


def test_arrays_that_differ_in_one_bit_or_change_while_tracing_are_kept_apart():
    scratch = np.zeros(100_000, np.float32)

    def f(x):
        scratch[len(x)] = -0.0
        signs = gd.signbit(gd.asarray(scratch))
        scratch[len(x)] = 0.0
        return signs.argmax()

    bundle = value(gd.build(f, ROWS, target="llvm"))
    scratch[:] = -1  # A bundle is a value.
    loaded = value(gd.load(bundles.parse(bytes(bundle))))
    assert [value(loaded(np.ones((n, 256), np.float32))) for n in (1, 2, 3)] == [1, 2, 3]


def test_building_holds_one_copy_and_saving_loading_and_running_hold_none(tmp_path, monkeypatch):
    table = np.ones((8192, 1024), np.float32)
    hashed, checksums = [], archives.checksums
    monkeypatch.setattr(archives, "checksums", lambda x: hashed.append(x) or checksums(x))

    def f(ids):
        return gd.asarray(table)[ids] @ table.T

    spec, file = gd.Spec(gd.Dim("n", [1, 2, 3]), gd.int32), tmp_path / "f.gpudsl"
    value(gd.build(f, gd.Spec(1, gd.int32), target="llvm"))  # It imports the compiler.
    hashed.clear()
    bundle, peak = peak_bytes(lambda: value(gd.build(f, spec, target="llvm")))
    assert (peak < 1.25 * table.nbytes, len(hashed)) == (True, 1)
    _, peak = peak_bytes(lambda: value(bundle.save(file)))
    assert peak < table.nbytes / 8
    got, peak = peak_bytes(lambda: value(value(gd.load(file))(np.int32([0, 1]))))
    assert (peak < table.nbytes / 8, got[1, -1]) == (True, 1024)


@pytest.mark.parametrize("is_zip64", [False, True])
def test_arrays_are_aligned_and_read_only(is_zip64, tmp_path, monkeypatch):
    if is_zip64:
        monkeypatch.setattr(archives, "_LEAST_ZIP64", 0)
    members = {f"arrays/{'1' * n}": bytes(archives.LEAST_MAPPED_BYTES + n) for n in range(1, 9)}
    with open(tmp_path / "f.zip", "w+b") as file:
        archives.write(file, {"manifest.json": b"{}", **members})
        file.flush()
        views = [np.frombuffer(x, np.uint8) for x in archives.read(file)[1].buffers().values()]
    assert {(type(x.base), x.ctypes.data % 64, x.flags.writeable) for x in views} == {
        (memoryview, 0, False)
    }


def test_damage_to_a_mapped_array_is_found_by_load(path, data):
    at = data.index(W.tobytes()) + W.nbytes // 2
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    assert "arrays/0 does not match its checksum" in gd.load(path).failure().message


def test_a_loaded_bundle_outlives_the_replacement_and_the_removal_of_its_file(path):
    f = value(gd.load(path))
    value(value(gd.build(lambda x: x @ -W, ROWS, target="llvm")).save(path))
    assert_right(f(X))
    assert_right(value(gd.load(path))(-X))
    path.unlink()
    assert_right(pickle.loads(pickle.dumps(f))(X))


def test_a_file_that_is_overwritten_in_place_fails_each_call_until_it_is_whole(path, data):
    f, resident = value(gd.load(path)), value(gd.run(gd.upload(X), "llvm"))
    calls = lambda: f(X), lambda: gd.run(f.program(resident).flat_map(gd.download))
    for time, changed in enumerate([data[:100], data.replace(W.tobytes(), (-W).tobytes())], 1):
        for call in calls * 2:  # The second round takes the fast paths.
            assert_right(call())
        path.write_bytes(changed)
        for error in (call().failure() for call in calls):
            assert (type(error), "overwritten" in error.message) == (gd.InvalidArgument, True)
        path.write_bytes(data)
        os.utime(path, (time, time))
    assert_right(f(X))


def repacked(data, compression, more=()):
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(out := io.BytesIO(), "w", compression) as new,
    ):
        new.mkdir("arrays")
        for name, contents in [*((x, old.read(x)) for x in reversed(old.namelist())), *more]:
            new.writestr(name, contents)
    return out.getvalue()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_repacked_bundle_opens_and_is_saved_as_it_was(path, data, compression):
    path.write_bytes(repacked(data, compression))
    assert_right(value(gd.load(path))(X))
    assert bytes(bundles.read(path)) == data


def test_a_bundle_that_inflates_too_far_or_in_another_way_is_refused(path, data, monkeypatch):
    monkeypatch.setattr(archives, "_FREE_INFLATED_BYTES", 0)
    zeros = [("zeros", bytes(200 * len(data)))]
    for each in (repacked(data, zipfile.ZIP_DEFLATED, zeros), repacked(data, zipfile.ZIP_BZIP2)):
        path.write_bytes(each)
        assert "repack it with no compression" in gd.load(path).failure().message
