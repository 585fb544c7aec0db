"""Reading what a run has written."""

import json
import struct

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.records import read_records


def weights(model):
    return dinotrain.load_backbone(model).state_dict()


def losses(run):
    return [(record["step"], record["loss"]) for record in read_records(run / "metrics.jsonl")]


def saved_steps(run):
    return RunFolder(run).checkpoint_steps()


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def status_rows(shown):
    """What `dinotrain status` printed, by row."""
    rows = {line[:11].strip(): line[12:] for line in shown.splitlines() if not line.startswith(" ")}
    return rows | {"events": "\n".join(line for line in shown.splitlines() if line.startswith(" "))}


def alerts(run):
    """The texts that an offline Weights & Biases has stored, by title."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = {}
    for path in run.glob("wandb/offline-run-*/*.wandb"):
        # LevelDB's log format: blocks of 32 KiB, in which each part of a record has 7 bytes before it.
        data, place, record = path.read_bytes(), 7, b""
        while (place := place + (left if (left := -place % 32768) < 7 else 0)) + 7 <= len(data):
            length, kind = struct.unpack_from("<HB", data, place + 4)
            record, place = record + data[place + 7 : place + 7 + length], place + 7 + length
            if kind in (1, 4):  # whole, or the last part
                alert, record = Record.FromString(record).alert, b""
                found |= {alert.title: alert.text} if alert.title else {}
    return found


def status(run, capsys):
    capsys.readouterr()
    assert main(["status", str(run)]) == 0
    return status_rows(capsys.readouterr().out)
