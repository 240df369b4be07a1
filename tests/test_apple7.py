"""The script that gives the apple7 text to Apple's compiler. Here `xcrun` is a stand-in."""

import pytest

from tests import apple7
from tests.metal_checks import check_metal
from tests.tools import script

# Its last arguments are `-o LIBRARY SOURCE`.
XCRUN = """
echo "$*" >> "${0%/*}/calls"
case "$*" in *metal3.2*$REFUSED) echo "error: refused" >&2; exit 1 ;; esac
while [ "$1" != -o ]; do shift; done
case "$3" in *$SKIPPED) ;; *) : > "$2" ;; esac
"""


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return apple7.write(tmp_path_factory.mktemp("apple7"), random_programs=2)


@pytest.fixture
def run(paths, tmp_path, monkeypatch):
    monkeypatch.setattr(apple7, "write", lambda *_: paths)
    monkeypatch.setenv("PATH", str(tmp_path))

    def run(refused="nothing", skipped="nothing"):
        script(tmp_path / "xcrun", f"REFUSED={refused} SKIPPED={skipped}\n{XCRUN}")
        apple7.main([str(tmp_path)])

    return run


def test_the_text_has_the_paths_that_only_apple_gpus_take(paths):
    texts = [each.read_text() for each in paths]
    words = "simdgroup_multiply_accumulate", "simd_shuffle", "simd_ballot", "threadgroup_barrier"
    for word in (*words, "simdgroup_barrier", "atomic_fetch_add_explicit", "popcount"):
        assert any(word in each for each in texts), word
    check_metal(texts)


def test_each_file_is_compiled_in_each_version(run, paths, tmp_path, capsys):
    run()
    assert sorted((tmp_path / "calls").read_text().splitlines()) == sorted(
        f"--sdk macosx metal {language} -o {path.with_suffix('.metallib')} {path}"
        for path in paths
        for language in apple7.LANGUAGES
    )
    assert f"{len(paths)} files compiled" in capsys.readouterr().out


def test_every_failure_is_reported(run, paths):
    with pytest.raises(SystemExit, match=f"3 of {2 * len(paths)} builds failed") as caught:
        run(refused="/softmax.metal", skipped="/blur.metal")
    assert "softmax.metal with -std=metal3.2" in str(caught.value)
    assert "error: refused" in str(caught.value)


def test_a_missing_xcrun_is_a_failure(run, tmp_path):
    with pytest.raises(SystemExit, match="no xcrun"):
        apple7.main([str(tmp_path)])
