"""Uploads a job's working copy to its bucket while training goes on. The machines need not share a disk.

The disk serves as the queue. Each rank uploads its shard file of a checkpoint and then deletes it. The main rank
uploads the manifest last, when it sees every shard file in the bucket, so a checkpoint counts only once it is
complete. No collective is involved.
"""

import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import TracebackType

from dinotrain.distributed.calls import on_main_rank
from dinotrain.distributed.ranks import group_rank, is_main
from dinotrain.errors import UserError, warning
from dinotrain.runs.best import BACKBONE_FILES, needed_steps
from dinotrain.runs.checkpoint import MANIFEST, Checkpoint
from dinotrain.runs.folder import CHECKPOINT_FILES, SPIKE_MARK, RunFolder
from dinotrain.runs.index import INDEX, TABLE
from dinotrain.runs.remote import store_of, url_of
from dinotrain.utils.files import matches_any

POLL_S = 0.5
RECORDS_EVERY_S = 60
LONGEST_PAUSE_S = 10  # between retries during an outage
START_TOKEN = ".start"  # the file that identifies the latest job; see `takeover.py`
_PATIENCE_AFTER_ERROR_S = 30  # short, because a rank that has died will never upload its shard
_IN_CHECKPOINT = re.compile(rf"checkpoints/step_\d{{8}}(/[^/]+|{re.escape(SPIKE_MARK)})")
_IN_BEST = re.compile(r"step_(\d{8})/([^/]+)")


class Superseded(UserError):
    """A later job has taken over the run."""


class Uploads:
    """Runs a rank's uploads in a background thread. For a local run it does nothing.

    Leaving the `with` block waits for the uploads that are under way.
    """

    def __init__(self, folder: RunFolder, root: RunFolder, say: Callable[[str], None], timeout_s: float) -> None:
        """`root` is the job's folder. `folder` is the same, or the subfolder of a student or of a teacher's heads."""
        self._sender = Sender(folder) if url_of(folder.path) else None
        self._root = root
        self._timeout_s = timeout_s
        self._rank = group_rank()
        self._is_main = is_main()
        self._say = say if self._is_main else self._print_with_rank
        self._thread = threading.Thread(target=self._upload_until_ended, daemon=True)
        self._ended = threading.Event()
        # `wait` requests a flush by raising the first count. The thread raises the second when nothing is left to send.
        self._flushes_requested = 0
        self._flushes_done = 0
        self._records_due_at = 0.0
        self._error: Exception | None = None

    def __enter__(self) -> "Uploads":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self.wait()
            elif isinstance(error, Exception):  # a second Ctrl-C is no Exception, and does not wait
                with suppress(UserError, OSError):
                    self.wait(min(self._timeout_s, _PATIENCE_AFTER_ERROR_S))
        finally:
            self._ended.set()

    def begin(self, steps_done: int) -> None:
        """Starts the thread. Every rank must call this."""
        sender = self._sender
        if sender is None:
            return
        on_main_rank(lambda: sender.remove_stale_checkpoints(steps_done))
        on_main_rank(sender.remove_stale_best)
        self._thread.start()

    def wait(self, patience_s: float | None = None) -> None:
        """Waits until all that this rank has written is in the bucket, or until nothing arrives for `patience_s`."""
        has_begun = self._thread.ident is not None
        if self._sender is None or not has_begun:
            return
        patience_s = patience_s or self._timeout_s
        self._flushes_requested += 1
        last_progress = self._sender.progress
        last_progress_at = time.monotonic()
        while self._flushes_done < self._flushes_requested:
            if isinstance(self._error, Superseded):
                raise self._error
            if self._sender.progress != last_progress:
                last_progress = self._sender.progress
                last_progress_at = time.monotonic()
            if time.monotonic() - last_progress_at > patience_s:
                raise OSError(
                    f"the upload to {self._sender.store.root} has stalled for {patience_s:g} s "
                    f"(health.timeout_s): {self._error or 'some rank has not sent its shard'}. What is left stays on "
                    "these machines, and the same command sends it"
                )
            time.sleep(POLL_S / 5)

    def _upload_until_ended(self) -> None:
        assert self._sender
        pause_s = POLL_S
        while not self._ended.wait(pause_s):
            try:
                self._upload_pending(self._sender)
                pause_s = POLL_S
            except Superseded as error:
                self._error = error
                self._root.stop_request.touch()
                return
            except Exception as error:  # each client library has different error types
                self._record_failure(error)
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)

    def _upload_pending(self, sender: "Sender") -> None:
        flushes_requested = self._flushes_requested
        is_due = flushes_requested > self._flushes_done or time.monotonic() > self._records_due_at
        sends_main_files = self._is_main and (is_due or sender.has_pending_work())
        if sender.shard_files(self._rank) or sends_main_files:
            self._check_start_token()
            sender.send_shards(self._rank)
        if sends_main_files:
            sender.send_main_files()
            self._records_due_at = time.monotonic() + RECORDS_EVERY_S
        if self._error:
            self._error = None
            self._say(f"uploads to {sender.store.root} work again")
            self._records_due_at = 0  # so that the log is uploaded with this line
        elif not (self._is_main and sender.has_pending_work()):
            self._flushes_done = flushes_requested

    def _record_failure(self, error: Exception) -> None:
        """Warns once for each outage. A checkpoint that was pruned during its upload is not a failure."""
        is_local_file_gone = isinstance(error, FileNotFoundError) and error.filename
        is_manifest_gone = isinstance(error, UserError)
        if is_local_file_gone or is_manifest_gone:
            return
        if self._error is None:
            with suppress(OSError):
                self._say(warning(f"{error}. Training goes on, and the upload is tried again"))
        self._error = error

    def _check_start_token(self) -> None:
        store = store_of(self._root.path)
        store.retry_pauses_s = ()  # the upload loop does the retrying
        if store.read_all(START_TOKEN) != (self._root.path / START_TOKEN).read_bytes():
            raise Superseded(
                f"another job has begun in run.dir={store.root}, so this one has stopped and sends no more"
            )

    def _print_with_rank(self, line: str) -> None:
        print(f"rank {self._rank}: {line}", file=sys.stderr)


class Sender:
    """Sends the files of one working copy to its bucket, in an order that keeps the remote run consistent."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.store = store_of(folder.path)
        self.progress = 0  # rises with each part that is sent, and with each file that any rank adds to the bucket
        self._sent_versions: dict[Path, tuple[int, int]] = {}  # the modification time and size of each sent record
        self._last_listing: set[str] = set()
        self._synced_steps = folder.checkpoint_steps()  # the local checkpoints when the bucket was last pruned

    def shard_files(self, rank: int | str) -> list[Path]:
        """The unsent shard files of a rank, or of all ranks if `rank` is "*"."""
        return sorted(self.folder.checkpoints.glob(f"step_*/__{rank}_*.distcp"))

    def has_pending_work(self) -> bool:
        """Whether the main rank has checkpoints or backbones to send, or checkpoints to prune in the bucket."""
        if self.folder.unsent_steps() or self._unsent_backbones() or self._unsent_best():
            return True
        return self._synced_steps != self.folder.checkpoint_steps()

    def send_shards(self, rank: int | str) -> None:
        for file in self.shard_files(rank):
            self._send(file)
            file.unlink(missing_ok=True)

    def send_main_files(self) -> None:
        """Sends the files that only the main rank writes. A step's logs and snapshot arrive before its checkpoint."""
        # Checkpoints that are saved after this point wait for the next call, since their logs may not be sent yet.
        local_steps = self.folder.checkpoint_steps()
        unsent_steps = self.folder.unsent_steps()
        # A resumed run scores a step again only if it finds no score, so the best backbone arrives before its score.
        unsent_best = self._unsent_best()
        for backbone in unsent_best:
            self._send_backbone(backbone)
        self._send_records()
        for backbone in self._unsent_backbones():
            self._send_backbone(backbone)
        if unsent_steps or local_steps != self._synced_steps:
            self._sync_checkpoints(local_steps, unsent_steps)
        if (unsent_best or unsent_steps) and self.folder.best_steps():
            self._prune_best()

    def remove_stale_checkpoints(self, steps_done: int) -> None:
        """Removes incomplete and later checkpoints from the bucket, so that new shard files never mix with theirs."""
        names = self._list_checkpoint_files()
        kept_steps = {step for step in _complete_steps(names) if step <= steps_done}
        self._remove_files([name for name in names if _step_of(name) not in kept_steps], MANIFEST)

    def remove_stale_best(self) -> None:
        """Removes the best backbones from the bucket that the start of this job has discarded."""
        self._remove_best(self._list_best_files(), kept_steps=set(self.folder.best_steps()))

    def _prune_best(self) -> None:
        """Goes by the checkpoints in the bucket, which may lag behind those on the disk."""
        files = self._list_best_files()
        complete_steps = [step for name, step in files.items() if name.endswith("/backbone.json")]
        checkpoint_steps = {*_complete_steps(self._list_checkpoint_files()), *self.folder.checkpoint_steps()}
        self._remove_best(files, needed_steps(complete_steps, sorted(checkpoint_steps)))

    def _list_best_files(self) -> dict[str, int]:
        """The step of each file of the best backbones in the bucket, without any files that a user has put there."""
        steps = {}
        for name in store_of(self.folder.best_so_far).listing():
            match = _IN_BEST.fullmatch(name)
            if match and match[2] in BACKBONE_FILES:
                steps[self._remote_name(self.folder.best_so_far / name)] = int(match[1])
        return steps

    def _remove_best(self, files: dict[str, int], kept_steps: set[int]) -> None:
        self._remove_files([name for name, step in files.items() if step not in kept_steps], "backbone.json")

    def _send_records(self) -> None:
        folder = self.folder
        files = [
            *folder.records(),
            *folder.checkpoints.glob(f"*{SPIKE_MARK}"),
            *folder.pictures.glob("step_*/*.png"),
            *folder.tensorboard.glob("events.out.tfevents.*"),
        ]
        for file in files:
            if file.exists():
                self._send_if_changed(file)

    def _send_if_changed(self, file: Path) -> None:
        stat = file.stat()
        version = (stat.st_mtime_ns, stat.st_size)
        if version == self._sent_versions.get(file):
            return
        # A copy is sent, because a log may grow during the upload.
        with tempfile.NamedTemporaryFile(dir=self.folder.path, prefix=".") as copy:
            shutil.copyfile(file, copy.name)
            self.store.put(Path(copy.name), self._remote_name(file))
        self._sent_versions[file] = version

    def _unsent_backbones(self) -> list[Path]:
        """The complete snapshots and the final backbone, as long as their tensors are still on the disk."""
        folders = [self.folder.snapshot_path(step) for step in self.folder.snapshot_steps()]
        folders.append(self.folder.backbone)
        return [path for path in folders if _has_tensors(path)]

    def _unsent_best(self) -> list[Path]:
        folders = [self.folder.best_path(step) for step in self.folder.best_steps()]
        return [path for path in folders if _has_tensors(path)]

    def _send_backbone(self, folder: Path) -> None:
        """The remote folder has no manifest while its files change. Only the manifest stays on the disk."""
        manifest = folder / "backbone.json"
        self.store.remove([self._remote_name(manifest)])
        other_files = [file for file in folder.iterdir() if file.is_file() and file != manifest]
        for file in (*other_files, manifest):
            self._send(file)
        for file in other_files:
            file.unlink()

    def _sync_checkpoints(self, local_steps: list[int], unsent_steps: list[int]) -> None:
        """Completes the checkpoints whose shard files have all arrived, and prunes the bucket to match the disk."""
        names = self._list_checkpoint_files()
        self.progress += len(names - self._last_listing)
        self._last_listing = names
        for step in unsent_steps:
            path = self.folder.checkpoint_path(step)
            if self._has_all_shards(path, names):
                self._send_index_and_manifest(path)
                names.add(self._remote_name(path / MANIFEST))
        # The newest complete checkpoint in the bucket stays, even if the disk has pruned it.
        newest = max(_complete_steps(names), default=0)
        pruned = [name for name in names if _step_of(name) < newest and _step_of(name) not in local_steps]
        self._remove_files(pruned, MANIFEST)
        self._synced_steps = local_steps

    def _has_all_shards(self, checkpoint: Path, remote_names: set[str]) -> bool:
        shard_files = Checkpoint.open(checkpoint).checksums.keys() - {INDEX, TABLE}
        return all(self._remote_name(checkpoint / name) in remote_names for name in shard_files)

    def _send_index_and_manifest(self, checkpoint: Path) -> None:
        for name in (TABLE, INDEX, MANIFEST):
            self._send(checkpoint / name)
        for name in (INDEX, TABLE):
            (checkpoint / name).unlink()

    def _list_checkpoint_files(self) -> set[str]:
        """The checkpoints' files in the bucket, without any files that a user has put among them."""
        names = set()
        for relative_name in store_of(self.folder.checkpoints).listing():
            name = f"checkpoints/{relative_name}"
            is_ours = name.endswith(SPIKE_MARK) or matches_any(Path(name), CHECKPOINT_FILES)
            if is_ours and _IN_CHECKPOINT.fullmatch(name):
                names.add(name)
        return names

    def _remove_files(self, names: list[str], manifest: str) -> None:
        """The manifests go first, so that a half-removed checkpoint or backbone never counts as complete."""
        self.store.remove([name for name in names if name.endswith(manifest)])
        self.store.remove([name for name in names if not name.endswith(manifest)])

    def _send(self, file: Path) -> None:
        self.store.put(file, self._remote_name(file), self._count_progress)
        self._count_progress()

    def _count_progress(self) -> None:
        self.progress += 1

    def _remote_name(self, file: Path) -> str:
        return str(file.relative_to(self.folder.path))


def _has_tensors(backbone: Path) -> bool:
    return (backbone / "backbone.json").exists() and any(backbone.glob("*.safetensors"))


def _complete_steps(remote_names: set[str]) -> set[int]:
    return {_step_of(name) for name in remote_names if name.endswith(MANIFEST)}


def _step_of(remote_name: str) -> int:
    return int(remote_name.removeprefix("checkpoints/step_")[:8])
