"""`load` rejects invalid state files, and `save` never loses the contents of an existing file."""

import contextlib
import copy
import io
import json
import os
import pickle
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import quasisum as qs
from quasisum._storage import atomic_write, state_file
from support.datasets import add_missing_values, make_dataset, run_batch, snapshot_state

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits and signals")


@pytest.fixture
def path(tmp_path):
    aggregator = qs.Aggregator("square", experts=["a", "b", "c"])
    run_batch(aggregator, add_missing_values(make_dataset(aggregator.loss, 10, 3)), delay=2)
    aggregator.save(tmp_path / "aggregator.state")
    return tmp_path / "aggregator.state"


def rewrite_archive(path, change):
    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    header = json.loads(arrays.pop("header").tobytes())
    change(header, arrays)
    with path.open("wb") as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


def test_format_round_trips_through_numpy(path):
    expected = snapshot_state(qs.load(path))
    rewrite_archive(path, lambda header, arrays: None)
    assert snapshot_state(qs.load(str(path))) == expected
    assert list(path.parent.iterdir()) == [path]


def test_load_raises_on_truncated_file(path):
    contents = path.read_bytes()
    for length in [*range(0, len(contents), 97), len(contents) - 1]:
        path.write_bytes(contents[:length])
        with pytest.raises(ValueError, match="cut off"):
            qs.load(path)


def test_load_raises_or_is_unaffected_by_corrupt_byte(path):
    contents, expected = path.read_bytes(), snapshot_state(qs.load(path))
    for offset in [*range(0, len(contents), 13), *range(len(contents) - 260, len(contents))]:
        path.write_bytes(
            contents[:offset] + bytes([contents[offset] ^ 0x41]) + contents[offset + 1 :]
        )
        with contextlib.suppress(ValueError):
            assert snapshot_state(qs.load(path)) == expected, offset


@pytest.mark.parametrize(
    "write",
    [
        lambda file: file.write(b"a,b\n1,2\n"),
        lambda file: pickle.dump(qs.Aggregator("log"), file),
        lambda file: np.save(file, np.ones(3)),
        lambda file: np.savez(file, x=np.ones(3)),
        lambda file: np.savez(file, header=np.array([{}])),
    ],
)
def test_load_raises_on_foreign_file(path, write):
    with path.open("wb") as file:
        write(file)
    with pytest.raises(ValueError, match="not a quasisum state file"):
        qs.load(path)


def test_load_raises_on_newer_format_or_missing_file(path):
    rewrite_archive(path, lambda header, arrays: header.update(quasisum_format=99))
    with pytest.raises(ValueError, match=r"format 99.*newer"):
        qs.load(path)
    with pytest.raises(FileNotFoundError):
        qs.load(path.with_name("absent"))


@pytest.mark.parametrize(
    "change",
    [
        lambda header, arrays: header.pop("arrays"),
        lambda header, arrays: header["state"].update(forecast_width=10**12),
        lambda header, arrays: header["state"].update(forecast_width=-1),
        lambda header, arrays: header["state"].update(experts=["a"]),
        lambda header, arrays: header["state"]["config"]["rule"].update(name="other"),
        lambda header, arrays: header["state"]["config"]["rule_spec"].update(name="other"),
        lambda header, arrays: arrays.update(expert_status=arrays["expert_status"][:-1]),
        lambda header, arrays: arrays.update(expert_status=arrays["expert_status"].astype("f4")),
        lambda header, arrays: arrays.pop("totals.round_count"),
        lambda header, arrays: arrays.update(prior=arrays["prior"][:2]),
        lambda header, arrays: arrays.update(prior=-arrays["prior"]),
        lambda header, arrays: arrays.pop("prior"),
    ],
    ids=range(12),
)
def test_load_raises_on_inconsistent_state(path, change):
    rewrite_archive(path, change)
    with pytest.raises(ValueError, match="damaged"):
        qs.load(path)


def test_load_raises_before_allocating_oversized_array(path):
    npy_header = io.BytesIO()
    shape = {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
    np.lib.format.write_array_header_2_0(npy_header, shape)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.npy", npy_header.getvalue())
    with pytest.raises(ValueError, match="more than the file can hold"):
        qs.load(path)


def test_save_raises_on_stale_state(path):
    first, second = qs.load(path), qs.load(path)
    for _ in range(2):
        first.update([1, 2, 3], 2)
        first.save(path)
    for overwrite in (False, True):
        with pytest.raises(RuntimeError, match="another job"):
            second.save(path, overwrite=overwrite)
    assert qs.load(path).rounds == first.rounds
    assert list(path.parent.iterdir()) == [path]


def test_load_restores_outstanding_predictions(path):
    x, y, _ = make_dataset(qs.losses.Square(), 3, 3, seed=5)
    for aggregator in (qs.load(path), qs.Aggregator("square", prior=[1, 2, 3])):
        aggregator.update(x[0], y[0])
        issued = [aggregator.predict(forecasts) for forecasts in x]
        aggregator.save(path.with_name("other"), overwrite=True)
        aggregators = [aggregator, qs.load(path.with_name("other"))]
        for instance in aggregators:
            for round_ in zip(x, y, issued, strict=True):
                instance.update(*round_)
        assert_array_equal(aggregators[0].weights, aggregators[1].weights)


@posix_only
def test_save_preserves_symlink_and_permissions(path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    qs.Aggregator("log").save(link, overwrite=True)
    assert link.is_symlink()
    assert (qs.load(path).loss.name, path.stat().st_mode & 0o777) == ("log", 0o600)


def test_save_error_reports_missing_directory(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.aggregator\.state"):
        qs.Aggregator("log").save(tmp_path / "absent" / "aggregator.state")


FULL_DISK_SCRIPT = """
import resource, signal, sys
import quasisum as qs
aggregator = qs.load(sys.argv[1])
aggregator.update([1, 2, 3], 2)
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
aggregator.save(sys.argv[1])
"""


@posix_only
@pytest.mark.parametrize("is_killed", [False, True], ids=["full disk", "killed while writing"])
def test_interrupted_save_preserves_previous_state(path, is_killed):
    expected, signal_action = path.read_bytes(), "SIG_DFL" if is_killed else "SIG_IGN"
    command = [sys.executable, "-B", "-c", FULL_DISK_SCRIPT, path, signal_action]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    if is_killed:
        assert result.returncode < 0
    else:
        assert result.stderr.splitlines()[-1].startswith("OSError")
        assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == expected
    qs.load(path).save(path)


def test_load_raises_on_unexpected_kind(path):
    assert qs.Aggregator.load(path).experts == ("a", "b", "c")
    with pytest.raises(ValueError, match="kind 'aggregator', expected 'panel'"):
        qs.Panel.load(path)
    rewrite_archive(path, lambda header, arrays: header.update(kind="other"))
    with pytest.raises(ValueError, match="kind 'other'"):
        qs.load(path)


@pytest.mark.parametrize("estimator_class", [qs.Aggregator, qs.Panel])
@pytest.mark.parametrize("is_state_file", [True, False])
def test_save_replaces_unread_file_only_with_overwrite(path, estimator_class, is_state_file):
    if not is_state_file:
        path.write_text("a,b\n1,2\n")
    contents, estimator = path.read_bytes(), estimator_class("absolute")
    with pytest.raises(FileExistsError, match="overwrite=True") as error:
        estimator.save(path)
    assert isinstance(error.value, RuntimeError)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (contents, [path])
    estimator.save(path, overwrite=True)
    estimator.save(path)
    assert repr(qs.load(path)) == repr(estimator)


def test_save_replaces_empty_file(path):
    path.write_bytes(b"")
    qs.Aggregator("log").save(path)
    assert qs.load(path).loss.name == "log"


def test_save_replaces_file_damaged_after_load_only_with_overwrite(path):
    aggregator = qs.load(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(FileExistsError, match="overwrite=True"):
        aggregator.save(path)
    aggregator.save(path, overwrite=True)
    assert snapshot_state(qs.load(path)) == snapshot_state(aggregator)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_save_by_copy_makes_original_stale(path, duplicate):
    original = qs.load(path)
    duplicate(original).save(path)
    with pytest.raises(RuntimeError, match="load it again"):
        original.save(path)


@posix_only
def test_save_identifies_file_by_resolved_path(path, monkeypatch):
    other_path = path.parent / "other" / path.name
    other_path.parent.mkdir()
    other_path.write_bytes(path.read_bytes())
    path.with_name("link").symlink_to(path)
    monkeypatch.chdir(path.parent)
    aggregator = qs.load(path.name)
    monkeypatch.chdir(other_path.parent)
    with pytest.raises(FileExistsError):
        aggregator.save(path.name)
    for alias in (path, "../link", f"../{path.name}"):
        aggregator.save(alias)


@posix_only
def test_concurrent_first_saves_have_one_success(tmp_path, monkeypatch):
    job_count, write_archive = 6, state_file._write_archive
    barrier = threading.Barrier(job_count, timeout=30)

    def write_and_wait(*arguments):
        write_archive(*arguments)
        barrier.wait()

    monkeypatch.setattr(state_file, "_write_archive", write_and_wait)
    jobs = [qs.Aggregator("square", experts=[index]) for index in range(job_count)]
    with ThreadPoolExecutor(job_count) as executor:
        futures = [executor.submit(job.save, tmp_path / "state") for job in jobs]
    errors = [future.exception() for future in futures]
    assert sum(isinstance(error, FileExistsError) for error in errors) == job_count - 1
    assert qs.load(tmp_path / "state").experts == (errors.index(None),)
    assert list(tmp_path.iterdir()) == [tmp_path / "state"]


@posix_only
@pytest.mark.parametrize("name", [".", "aggregator.state"])
def test_save_succeeds_under_flock_on_directory_or_file(path, name):
    import fcntl

    descriptor, aggregator = os.open(path.parent / name, os.O_RDONLY), qs.load(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        aggregator.update([1, 2, 3], 2)
        aggregator.save(path)
    finally:
        os.close(descriptor)
    assert qs.load(path).rounds == aggregator.rounds


@posix_only
def test_save_raises_on_lock_timeout(path, monkeypatch):
    contents, aggregator = path.read_bytes(), qs.load(path)
    with atomic_write._lock_file(path), monkeypatch.context() as patch:
        patch.setattr(atomic_write, "LOCK_TIMEOUT_SECONDS", 0.05)
        with pytest.raises(TimeoutError, match=r"save-lock for 0\.05 seconds"):
            aggregator.save(path)
    assert path.read_bytes() == contents
    # A killed process leaves its lock file behind, unlocked.
    path.with_name(f".{path.name}.save-lock").touch()
    aggregator.save(path)
    assert list(path.parent.iterdir()) == [path]
