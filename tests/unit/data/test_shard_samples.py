"""A shard gives the samples and labels that the webdataset library gives, or says how it departs from those."""

import random

import pytest
import webdataset

from tests.support.shards import ours, write

NAMES = ["0", "1", "17", "a", "A", "b c", "ü", "x/0", "x/a", "y/0", "y.z/0", "./q", "n01_2"]
FIELDS = [
    ["jpg"],
    ["png", "cls"],
    ["JPG", "cls", "txt"],
    ["webp", "json"],
    ["image.jpg", "depth.png", "cls"],
    ["jpg", "mask.png"],
    ["rgb.png", "seg.png", "json", "npy"],
]


def sample(name, fields, number):
    """Every file's bytes are its own, so they tell which file was taken."""
    special = {"cls": b"%d" % (number % 5), "json": b'{"label": %d}' % (number % 5)}
    return [(f"{name}.{field}", special.get(field, f"{field} of {number}".encode())) for field in fields]


def theirs(path, image):
    found = []
    for one in webdataset.WebDataset(str(path), shardshuffle=False):
        label = one.get("cls") or one.get("json", b"")[10:-1]
        found += [(one[image.lower()], label.decode() or None)] if image.lower() in one else []
    return found


@pytest.mark.parametrize("seed", range(150))
def test_samples_and_labels_are_the_librarys(seed, tmp_path):
    rng = random.Random(seed)
    fields, names = rng.choice(FIELDS), [rng.choice(NAMES)]
    while len(names) < 8:  # a key may come again, though not at once, which the library refuses
        names += {rng.choice(NAMES)} - {names[-1]}
    samples = [sample(name, fields, number) for number, name in enumerate(names)]
    members = [member for own in samples for member in rng.sample(own, len(own))]
    found, notices = ours(path := write(tmp_path / "0.tar", members))
    wanted = theirs(path, fields[0])
    if any("as on unpacking" in notice for notice in notices):  # a plain tar of class folders
        assert len(fields) == 1 and {image for image, _ in found} < {image for image, _ in wanted}
    elif {"cls", "json"} & set(fields):
        assert found == wanted
    else:
        assert [image for image, _ in found] == [image for image, _ in wanted]


@pytest.mark.parametrize("seed", range(50))
def test_an_unsorted_tar_gives_the_sorted_ones_samples_and_says_so(seed, tmp_path):
    rng = random.Random(seed)
    fields = rng.choice([one for one in FIELDS if len(one) > 1])
    members = [member for number in range(6) for member in sample(f"s{number}", fields, number)]
    found, notices = ours(write(tmp_path / "unsorted.tar", rng.sample(members, len(members))))
    assert sorted(found) == sorted(theirs(write(tmp_path / "sorted.tar", members), fields[0]))
    assert any("lie apart" in notice for notice in notices)
