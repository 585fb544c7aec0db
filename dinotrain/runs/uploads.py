"""Sends a job's working copy to its URL, while training goes on. The machines need share no disk.

The disk is the queue: each rank sends its own shard of a checkpoint and deletes it. The main rank sends the manifest
last, once it sees every shard there, so a checkpoint counts only when it is whole. No collective is involved.
"""

import os
import re
import secrets
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import TracebackType

from dinotrain.distributed.calls import on_all_ranks, on_main_rank
from dinotrain.distributed.ranks import group_rank, is_main
from dinotrain.errors import UserError, warning
from dinotrain.runs.checkpoint import MANIFEST, Checkpoint
from dinotrain.runs.folder import CHECKPOINT_FILES, RunFolder
from dinotrain.runs.index import INDEX, TABLE
from dinotrain.runs.remote import alone_with, pull, store_of, url_of

POLL_S, RECORDS_EVERY_S, LONGEST_PAUSE_S = 0.5, 60, 10
_PATIENCE_AFTER_ERROR_S = 30  # a rank that has died will never send its shard
_START = ".start"  # holds a token of the job that began last; its copy shows whose files a disk has
_IS_RESTART = "DINOTRAIN_IS_RESTART"  # deploy/node.sh sets it


class Superseded(UserError):
    pass


def catch_up(root: RunFolder) -> None:
    """Every rank calls it. Sends what the last job had to leave on these disks, and starts them afresh from the URL.

    The job holds the lease by then.
    """
    store = store_of(root.path)

    def begin() -> bytes | None:
        names = store.versions()
        visible = [name for name in names if not name.startswith(".")]  # some consoles mark a folder by a hidden file
        if visible and not {_START, root.manifest.name, root.job.name} & names.keys():
            raise UserError(f"run.dir={store.root} is not a run folder but holds {min(visible)}; choose another")
        newest = store.read_all(_START) if _START in names else None
        if os.environ.get(_IS_RESTART) and own_token() not in (None, newest):  # or the two would evict each other
            raise Superseded(f"another job has begun in run.dir={store.root}, so this one does not restart")
        return newest

    def own_token() -> bytes | None:
        return (root.path / _START).read_bytes() if (root.path / _START).exists() else None

    def each_left(send: Callable[[_Sender], object]) -> None:
        with alone_with(root.path):
            if token and own_token() == token:
                for folder in (root.path, *(one.parent for one in root.path.glob("*/checkpoints"))):
                    send(_Sender(RunFolder(folder)))

    def clear() -> None:
        with alone_with(root.path):
            if own_token() not in (None, token) and (steps := root.unsent_steps()):
                print(
                    f"dinotrain: warning: a later job went on without this disk's unsent step {steps[-1]}, "
                    "which is dropped",
                    file=sys.stderr,
                )
            for entry in set(root.path.glob("*")) - {root.claim}:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def restore() -> None:
        root.path.mkdir(parents=True, exist_ok=True)
        pull(root.path)

    token = on_main_rank(begin)
    on_all_ranks(lambda: each_left(lambda sender: sender.send_shards("*")))
    on_all_ranks(lambda: each_left(lambda sender: sender.send_the_rest() if sender.folder.log.exists() else None))
    on_all_ranks(clear)
    on_all_ranks(restore)


def take_over(root: RunFolder) -> None:
    """Every rank calls it, after `catch_up` and once the job is known to be able to train.

    An older job that was cut off until its lease ran out then stops.
    """
    token = on_main_rank(lambda: secrets.token_hex(8).encode())

    def restore() -> None:
        pull(root.path)  # that job may have sent more meanwhile
        with alone_with(root.path):
            (root.path / _START).write_bytes(token)

    on_main_rank(lambda: store_of(root.path).write(_START, token))
    on_all_ranks(restore)


class _Sender:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.store = folder, store_of(folder.path)
        self.progress = 0  # rises with each part that is sent, and each file that arrives from anyone
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._seen: set[str] = set()
        self._kept = folder.checkpoint_steps()

    def shards(self, rank: int | str) -> list[Path]:
        return sorted(self.folder.checkpoints.glob(f"step_*/__{rank}_*.distcp"))

    def weights(self) -> list[Path]:
        folders = *map(self.folder.snapshot_path, self.folder.snapshot_steps()), self.folder.backbone
        return [
            folder for folder in folders if (folder / "backbone.json").exists() and any(folder.glob("*.safetensors"))
        ]

    def has_news(self) -> bool:
        return bool(self.folder.unsent_steps() or self.weights()) or self._kept != self.folder.checkpoint_steps()

    def send_shards(self, rank: int | str) -> None:
        for file in self.shards(rank):
            self._put(file)
            file.unlink(missing_ok=True)

    def send_the_rest(self) -> None:
        """What a checkpoint's step has logged, and its snapshot, arrive before the checkpoint."""
        folder, steps, unsent = self.folder, self.folder.checkpoint_steps(), self.folder.unsent_steps()
        for file in (
            *folder.records(),
            *folder.checkpoints.glob("*.before_spike"),
            *folder.pictures.glob("step_*/*.png"),
            *folder.tensorboard.glob("events.out.tfevents.*"),
        ):
            self._send_if_changed(file)
        for weights in self.weights():
            self.store.remove([self._name(manifest := weights / "backbone.json")])
            files = sorted((file for file in weights.iterdir() if file.is_file()), key=manifest.__eq__)
            for file in files:
                self._put(file)
            for file in files[:-1]:
                file.unlink()
        if unsent or steps != self._kept:
            names = self.checkpoint_files()
            self.progress, self._seen = self.progress + len(names - self._seen), names
            for path in map(folder.checkpoint_path, unsent):
                names |= self._complete(path, names)
            newest = max((_step(name) for name in names if name.endswith(MANIFEST)), default=0)
            self.remove_checkpoints(names, lambda step: step < newest and step not in steps)
            self._kept = steps

    def checkpoint_files(self) -> set[str]:
        """Ours, at the URL."""
        names = (f"checkpoints/{name}" for name in store_of(self.folder.checkpoints).versions())
        ours = (
            name for name in names if name.endswith(".before_spike") or any(map(Path(name).match, CHECKPOINT_FILES))
        )
        return {name for name in ours if re.fullmatch(r"checkpoints/step_\d{8}(/[^/]+|\.before_spike)", name)}

    def remove_checkpoints(self, names: set[str], is_unwanted: Callable[[int], bool]) -> None:
        unwanted = [name for name in names if is_unwanted(_step(name))]
        self.store.remove([name for name in unwanted if name.endswith(MANIFEST)])
        self.store.remove([name for name in unwanted if not name.endswith(MANIFEST)])

    def _complete(self, path: Path, names: set[str]) -> set[str]:
        if not {self._name(path / name) for name in Checkpoint.open(path).checksums.keys() - {INDEX, TABLE}} <= names:
            return set()
        for name in (TABLE, INDEX, MANIFEST):
            self._put(path / name)
        for name in (INDEX, TABLE):
            (path / name).unlink()
        return {self._name(path / MANIFEST)}

    def _send_if_changed(self, file: Path) -> None:
        if file.exists() and (stamp := (file.stat().st_mtime_ns, file.stat().st_size)) != self._stamps.get(file):
            with tempfile.NamedTemporaryFile(dir=self.folder.path, prefix=".") as copy:  # a log grows meanwhile
                self.store.put(Path(shutil.copyfile(file, copy.name)), self._name(file))
            self._stamps[file] = stamp

    def _put(self, file: Path) -> None:
        def note_progress() -> None:
            self.progress += 1

        self.store.put(file, self._name(file), note_progress)
        note_progress()

    def _name(self, file: Path) -> str:
        return str(file.relative_to(self.folder.path))


class Uploads:
    """Every rank makes one; for a local run it does nothing. Leaving the `with` block waits for what is under way."""

    def __init__(self, folder: RunFolder, root: RunFolder, say: Callable[[str], None], timeout_s: float) -> None:
        """`root` is the job's folder, of which `folder` may be a part."""
        self._sender = _Sender(folder) if url_of(folder.path) else None
        self._root, self._timeout_s, self._rank, self._is_main = root, timeout_s, group_rank(), is_main()
        self._say = say if self._is_main else lambda line: print(f"rank {self._rank}: {line}", file=sys.stderr)
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._ended, self._asked, self._answered = threading.Event(), 0, 0
        self._error: Exception | None = None

    def __enter__(self) -> "Uploads":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self.wait()
            elif isinstance(error, Exception):  # but not after a second Ctrl-C
                with suppress(UserError, OSError):
                    self.wait(min(self._timeout_s, _PATIENCE_AFTER_ERROR_S))
        finally:
            self._ended.set()

    def begin(self, steps_done: int) -> None:
        """Every rank calls it. A new shard must not meet what an earlier job left of the same step."""

        def clear(sender: _Sender) -> None:
            names = sender.checkpoint_files()
            whole = {_step(name) for name in names if name.endswith(MANIFEST) and _step(name) <= steps_done}
            sender.remove_checkpoints(names, lambda step: step not in whole)

        if sender := self._sender:
            on_main_rank(lambda: clear(sender))
            self._thread.start()

    def wait(self, patience_s: float | None = None) -> None:
        """Until all that this rank has written is at the URL. It gives up when nothing has arrived for that long."""
        if not (self._sender and self._thread.ident):
            return
        self._asked += 1
        progress, since = self._sender.progress, time.monotonic()
        while self._answered < self._asked:
            if isinstance(self._error, Superseded):
                raise self._error
            if progress != self._sender.progress:
                progress, since = self._sender.progress, time.monotonic()
            if time.monotonic() - since > (patience_s or self._timeout_s):
                raise OSError(
                    f"the upload to {self._sender.store.root} has stalled for {patience_s or self._timeout_s:g} s "
                    f"(health.timeout_s): {self._error or 'some rank has not sent its shard'}. What is left stays on "
                    "these machines, and the same command sends it"
                )
            time.sleep(POLL_S / 5)

    def _work(self) -> None:
        assert self._sender
        sender, pause_s, records_due = self._sender, POLL_S, 0.0
        while not self._ended.wait(pause_s):
            asked = self._asked
            try:
                is_due = asked > self._answered or time.monotonic() > records_due
                sends_the_rest = self._is_main and (is_due or sender.has_news())
                if sender.shards(self._rank) or sends_the_rest:
                    self._check_token()
                    sender.send_shards(self._rank)
                if sends_the_rest:
                    sender.send_the_rest()
                    records_due = time.monotonic() + RECORDS_EVERY_S
                if self._error:
                    self._error = None
                    self._say(f"uploads to {sender.store.root} work again")
                    records_due = 0  # so that this line gets there too
                elif not (self._is_main and sender.has_news()):
                    self._answered = asked
                pause_s = POLL_S
            except Superseded as error:
                self._error = error
                self._root.stop_request.touch()
                return
            except Exception as error:  # each client has error types of its own
                was_pruned = (isinstance(error, FileNotFoundError) and error.filename) or isinstance(error, UserError)
                if not (self._error or was_pruned):
                    with suppress(OSError):
                        self._say(warning(f"{error}. Training goes on, and the upload is tried again"))
                self._error, pause_s = self._error if was_pruned else error, min(2 * pause_s, LONGEST_PAUSE_S)

    def _check_token(self) -> None:
        store = store_of(self._root.path)
        store.retry_pauses_s = ()
        if store.read_all(_START) != (self._root.path / _START).read_bytes():
            raise Superseded(
                f"another job has begun in run.dir={store.root}, so this one has stopped and sends no more"
            )


def _step(name: str) -> int:
    return int(name.removeprefix("checkpoints/step_")[:8])
