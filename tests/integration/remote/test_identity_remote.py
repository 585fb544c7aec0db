"""Shards in a bucket are the same data as on a disk, until one is replaced."""

from dinotrain.cli.entry import main
from dinotrain.utils.storage import Store
from tests.support import every_source
from tests.support.every_source import IMAGES, MODEL
from tests.support.object_storage import needs_server


@needs_server
def test_features_outlive_an_upload_of_their_shards_and_not_a_replaced_one(server, tmp_path, capsys):
    arguments = ["embed", MODEL, f"out={tmp_path / 'features'}"]
    assert main([*arguments, *every_source.shards(tmp_path, IMAGES)]) == 0
    made = (tmp_path / "features/cls-000000.npy").stat().st_mtime_ns
    bucket = Store("s3://bucket/shards")
    for name in ("0.tar", "1.tar"):
        bucket.put(tmp_path / "shards" / name, name)
    assert main([*arguments, "data.path=s3://bucket/shards"]) == 0
    assert (tmp_path / "features/cls-000000.npy").stat().st_mtime_ns == made

    changed = bytearray((tmp_path / "shards/1.tar").read_bytes())
    changed[700] ^= 1
    bucket.write("1.tar", bytes(changed))
    assert main([*arguments, "data.path=s3://bucket/shards"]) == 2 and "other images" in capsys.readouterr().err
