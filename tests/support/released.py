"""Unpacks what a release stored, as if that release had run in the given folder."""

import hashlib
import json
import tarfile


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        for entry in tar:
            if not entry.isfile():
                continue
            stored = tar.extractfile(entry).read()
            moved = stored.replace(b"@HERE@", bytes(folder))
            if moved != stored and entry.name.endswith("/checkpoint.json"):
                moved = with_new_checksum(moved)
            path = folder / entry.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(moved)
    return json.loads((folder / "wanted.json").read_text())


def with_new_checksum(text):
    """A checkpoint's manifest names the folder that its run started in."""
    manifest = json.loads(text)
    del manifest["checksum"]
    checksum = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    return json.dumps(manifest | {"checksum": checksum}).encode()
