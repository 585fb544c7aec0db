"""One live job for a run, where there are no locks."""

import errno
import fcntl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dinotrain import UserError
from dinotrain.runs import lock
from dinotrain.runs.lock import lease, name_for_disk
from dinotrain.runs.remote import located, working_copy
from dinotrain.utils.storage import Store
from tests.support.object_storage import NAME, URL, needs_server


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lock, "RENEW_S", 0.2)


@needs_server
def test_a_url_is_refused_while_its_job_lives_and_taken_after_a_crash(server, remote, capsys, monkeypatch):
    store = Store(URL)
    store.write("", b"")  # the empty folder of a web console
    store.write("checkpoints/", b"")
    remote("run.stop_at=1")
    token = store.read_all(".start")
    assert not any(folder.stat().st_mode & 0o077 for folder in (working_copy(URL), located(URL)))
    with lease(store, print):
        remote(status=2)
    assert "is in use by process" in capsys.readouterr().err and store.read_all(".start") == token
    store.write(f".leases/{name_for_disk(working_copy(URL))}", b"a job that crashed on this disk")
    remote("run.stop_at=2", wiped=False)
    assert "waiting" not in capsys.readouterr().out
    store.write(".leases/elsewhere", b"a job that crashed on another")
    monkeypatch.setattr(lock, "EXPIRY_S", 0.5)
    remote("run.stop_at=3")
    assert "resuming from step 2" in capsys.readouterr().out
    assert ".leases/elsewhere" not in server.names(NAME)


def test_a_folder_without_locks_has_a_lease(refusal, train, tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    (tmp_path / "run").mkdir()
    with lease(Store(str(tmp_path / "run")), print):
        assert "is in use by process" in refusal("run")
    train("run", "run.steps=1")


def test_a_requeued_job_waits_for_its_last_attempt_to_end(tmp_path):
    last = lease(Store(str(tmp_path)), print)
    last.__enter__()
    ending = threading.Timer(3 * lock.RENEW_S, last.__exit__, (None, None, None))
    ending.start()
    with lease(Store(str(tmp_path)), print, "again", patience_s=20):
        assert [path.name for path in (tmp_path / ".leases").iterdir()] == ["again"]
    ending.join()


def test_a_slow_answer_does_not_run_a_lease_out(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_S", 0.2)
    (tmp_path / ".leases").mkdir()
    (held := tmp_path / ".leases/healthy").write_text("the first job\n1")
    read, reads = Store.read_all, []

    def slowly(store, name):
        reads.append(name)
        data = read(store, name)
        if len(reads) == 2:  # neither job gets through for a while
            time.sleep(0.3)
            held.write_text("the first job\n2")
        return data

    monkeypatch.setattr(Store, "read_all", slowly)
    with pytest.raises(UserError, match="in use by the first job"), lease(Store(str(tmp_path)), print):
        pass


def test_of_jobs_that_start_at_once_one_gets_in(tmp_path):
    together, refused = threading.Barrier(4), []

    def job(number):
        together.wait()
        try:
            with lease(Store(str(tmp_path)), print):
                deadline = time.monotonic() + 20
                while len(refused) < 3 and time.monotonic() < deadline:
                    time.sleep(0.02)
        except UserError:
            refused.append(number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(4)))
    assert len(refused) == 3
