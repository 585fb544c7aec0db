"""The start of a job whose run lives in a bucket: it takes the run over from the previous job.

Each job writes a random start token to the bucket and to its working copies. A working copy whose token differs from
the bucket's token was left by a job that has been superseded, and nothing in it may be uploaded.
"""

import os
import secrets
import shutil
import sys

from dinotrain.distributed.calls import on_all_ranks, on_main_rank
from dinotrain.errors import UserError
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import lock_copy, pull, store_of
from dinotrain.runs.uploads import START_TOKEN, Sender, Superseded

_IS_RESTART = "DINOTRAIN_IS_RESTART"  # deploy/node.sh sets this variable when it restarts a failed job


def catch_up(root: RunFolder) -> None:
    """Uploads what the previous job left on these disks, and then resets the working copies from the bucket.

    Every rank must call this, after the job has taken the lease.
    """
    token = on_main_rank(lambda: _check_bucket(root))
    # All shard files must have arrived before any manifest is sent, so these are separate collectives.
    on_all_ranks(lambda: _send_leftover_shards(root, token))
    on_all_ranks(lambda: _send_other_leftovers(root, token))
    on_all_ranks(lambda: _clear_working_copy(root, token))
    on_all_ranks(lambda: _restore_working_copy(root))


def take_over(root: RunFolder) -> None:
    """Writes a new start token, which stops an older job that was only cut off until its lease expired.

    Every rank must call this, after `catch_up` and once the job is known to be able to train.
    """
    token = on_main_rank(lambda: secrets.token_hex(8).encode())

    def update_working_copy() -> None:
        pull(root.path)  # the older job may have uploaded more in the meantime
        with lock_copy(root.path):
            (root.path / START_TOKEN).write_bytes(token)

    on_main_rank(lambda: store_of(root.path).write(START_TOKEN, token))
    on_all_ranks(update_working_copy)


def _check_bucket(root: RunFolder) -> bytes | None:
    """Refuses a URL that this job must not write to. Returns the start token of the latest job, if there was any."""
    store = store_of(root.path)
    names = store.listing()
    is_run = any(name in names for name in (START_TOKEN, root.manifest.name, root.job.name))
    visible = [name for name in names if not name.startswith(".")]  # some consoles mark a folder with a hidden file
    if visible and not is_run:
        raise UserError(f"run.dir={store.root} is not a run folder but holds {min(visible)}; choose another")
    token = store.read_all(START_TOKEN) if START_TOKEN in names else None
    # If a superseded job restarted itself, the two jobs would keep evicting each other.
    if os.environ.get(_IS_RESTART) and _is_superseded(root, token):
        raise Superseded(f"another job has begun in run.dir={store.root}, so this one does not restart")
    return token


def _local_token(root: RunFolder) -> bytes | None:
    path = root.path / START_TOKEN
    return path.read_bytes() if path.exists() else None


def _is_superseded(root: RunFolder, latest_token: bytes | None) -> bool:
    """Whether another job has begun since this working copy was written."""
    local_token = _local_token(root)
    return local_token is not None and local_token != latest_token


def _folders_of_latest_job(root: RunFolder, latest_token: bytes | None) -> list[RunFolder]:
    """The run and its students on this disk, provided that the latest job wrote them."""
    if not latest_token or _local_token(root) != latest_token:
        return []
    subfolders = [RunFolder(checkpoints.parent) for checkpoints in root.path.glob("*/checkpoints")]
    return [root, *subfolders]


def _send_leftover_shards(root: RunFolder, latest_token: bytes | None) -> None:
    with lock_copy(root.path):
        for folder in _folders_of_latest_job(root, latest_token):
            Sender(folder).send_shards("*")


def _send_other_leftovers(root: RunFolder, latest_token: bytes | None) -> None:
    with lock_copy(root.path):
        for folder in _folders_of_latest_job(root, latest_token):
            if folder.log.exists():  # only the disk of the main rank has the log
                Sender(folder).send_main_files()


def _clear_working_copy(root: RunFolder, latest_token: bytes | None) -> None:
    with lock_copy(root.path):
        unsent_steps = root.unsent_steps()
        if unsent_steps and _is_superseded(root, latest_token):
            print(
                f"dinotrain: warning: a later job went on without this disk's unsent step {unsent_steps[-1]}, "
                "which is dropped",
                file=sys.stderr,
            )
        for entry in set(root.path.glob("*")) - {root.lock_file}:
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()


def _restore_working_copy(root: RunFolder) -> None:
    root.path.mkdir(parents=True, exist_ok=True)
    pull(root.path)
