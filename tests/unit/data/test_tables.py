"""A table gives what the clean table gives, or a message that names what is wrong with it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dinotrain import UserError
from dinotrain.config.schema.data import SourceConfig
from dinotrain.config.schema.inference import EvalSettings
from dinotrain.data.metadata.tensors import gather_metadata
from dinotrain.data.sources.opening import open_source
from dinotrain.eval.datasets.labelled import LabelledImages
from dinotrain.eval.datasets.targets import targets_of
from dinotrain.objectives.group_losses import Metadata
from tests.support import field_files as files
from tests.support.field_files import noise

CLEAN = "id,label,patient,mass\n0007,1,Zoë,1020.5\n0008,0,Zoë,980\n0110,1,Al,1300\n0111,,Bo,\n"
SEMICOLONS = CLEAN.replace(",", ";").replace("1020.5", "1020,5")


def touch(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def with_table(data, text, **settings):
    table = data.parent / "table.csv"
    table.write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_source(str(data), "data.path", SourceConfig(table=str(table), **settings))


def values(column):
    return [[*column.values, None][code] for code in column.codes]


def meaning(source):
    mass = Metadata(gather_metadata(source, range(len(source))))["mass"].nan_to_num(-1).tolist()
    return source.classes, values(source.column("label")), values(source.groups()), mass


@pytest.fixture
def data(tmp_path):
    return touch(tmp_path / "data", "0007.png 0008.png 0110.png 0111.png")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        SEMICOLONS,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        "\ufeff" + CLEAN,
        "\n,,,\n" + CLEAN + ",,,\n",
        "sep=;\r\n" + SEMICOLONS,
        "\ufeffsep=,\n" + CLEAN,
        CLEAN.replace("mass\n", "mass\n,,,g\n"),
        CLEAN.replace("mass\n", "mass\n-,class,name,[g]\n"),
        CLEAN.replace("0110", "id,label,patient,mass\n0110"),
        CLEAN + "Total,,,3300.5\n",
        CLEAN.replace("0007,1,", "0007,1.0,").replace("0111,,Bo,", "0111,NaN,Bo,NULL"),
        CLEAN.replace("1020.5", "1.0205E+03"),
        "\n".join(f"{number or ''},{line}" for number, line in enumerate(CLEAN.splitlines())),
        "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    ],
)
def test_a_table_as_people_save_it_means_the_same(data, text):
    wanted = ["0", "1"], ["1", "0", "1", None], ["Zoë", "Zoë", "Al", "Bo"], [1020.5, 980, 1300, -1]
    assert meaning(with_table(data, text)) == wanted


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Study of 2024\n" + CLEAN, "title row 'Study of 2024'"),
        ("Study of 2024,,,\n" + CLEAN, "title row"),
        ("Study of 2024\n\n" + SEMICOLONS, "title row"),
        ("Study,exported,,today\n" + CLEAN, "title row"),
        ("Study A, exported today\n" + CLEAN, "title row"),
        (CLEAN.partition("\n")[2], "no header"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.replace("patient", "mass "), "several columns called 'mass'"),
        (CLEAN.replace("1020.5", '"1,020.5"'), "holds '1,020.5'; write each without a thousands mark"),
        (CLEAN.replace("1020.5", "1,020.5"), "more cells than its header in line 2"),
        (CLEAN.replace("1020.5", "1 020.5").replace("1300", "1 300"), "thousands mark"),
        (CLEAN.replace("1020.5", '"1020,5"'), "decimal comma"),
        (SEMICOLONS.replace("1020,5", "1.020,5"), "thousands mark"),
        (SEMICOLONS.replace("1300", "1.300"), "'1.300', whose '.' may be a thousands mark"),
        (SEMICOLONS.replace("1020,5", "1,020"), "may be a thousands mark"),
        (CLEAN.replace(",", "\t").replace("1020.5", "1.020").replace("980", "1.980"), "may be a thousands mark"),
        (CLEAN.replace("1020.5", "1.020").replace("1300", "1.300"), "may be a thousands mark"),
        (CLEAN.replace(".5", " g").replace("980", "980 g").replace("1300", "1300 g"), "a unit"),
        (CLEAN.replace("980", "#DIV/0!"), "'mass' must hold numbers, and holds '#DIV/0!'"),
        (CLEAN.replace("0111,,", "0111,?,").replace("8,0,", "8,cat,"), "holds the label '\\?'"),
        (CLEAN.replace("0111,,", "0111,?,"), "holds the label '\\?'"),
        (CLEAN.replace("\n000", "\n").replace("\n0", "\n"), "leading zeros"),
        (CLEAN.replace("0007", "7"), "'7' where the data has '0007.png': leading zeros"),
        (CLEAN.replace("0007", "1.23457E+11"), "scientific notation"),
        (CLEAN.replace("Al", "1.23457E+11"), "scientific notation"),
        (CLEAN.replace("Al", '"Al'), "line 4.*quotes"),
        (CLEAN.replace("0008", "0007"), "differing rows for '0007'"),
    ],
)
def test_a_table_that_cannot_be_read_for_sure_names_the_cause(data, text, cause):
    with pytest.raises(UserError, match=cause):
        meaning(with_table(data, text))


def test_an_odd_cell_matters_only_where_its_column_is_used(data):
    source = with_table(data, "id,spot,age\n0007,0,3\n0008,1,4\n0110,1,5\n0111,unsure,6\n")
    assert Metadata(gather_metadata(source, [0, 3]))["age"].tolist() == [3, 6]
    with pytest.raises(UserError, match="'spot' must hold numbers, and holds 'unsure'"):
        targets_of(source, EvalSettings(task="multilabel", targets=["spot"]), None)


@pytest.mark.parametrize(
    ("names", "text", "labels"),
    [
        ("a/1.png b/1.png", "path,label\na/1,x\nb\\1.png,y", "xy"),
        ("1.png a/1.png", "path,label\n1.png,x\na/1.png,y", "xy"),
        ("1/1.png 1/2.png 2/1.png", "study,label\n1,x\n2,y", "xxy"),
        ("1.png 2.png 3.png", "age,id,label\n1,3.0,z\n1,2.0,y\n2,1.0,x", "xyz"),
        ("1.png 2.png", "cell,label\n2,y\n1,x", "xy"),
        ("a.ome.tif b.ome.tif", "name,label\na,x\nb.ome,y", "xy"),
        ("p/1.png q/2.png r/n.png", "study,note,label\np,,x\nq,,y\nr,n,z", "xyz"),
        ("p/a.png q/b.png", "patient,file,label\nq,a.png,x\np,b.png,y", "xy"),
    ],
)
def test_rows_are_joined_where_there_is_no_doubt(tmp_path, names, text, labels):
    assert values(with_table(touch(tmp_path / "data", names), text).column("label")) == list(labels)


@pytest.mark.parametrize(
    ("names", "text", "cause"),
    [
        ("1.png 2.png 3.png", "id,weight,label\nA,2,x\nB,3,y", "'weight' fit 2 of 3, which may be chance"),
        ("1.png 2.png 3.png", "id,label\n2,x\n9,y", "data.table_key"),
        ("01.png 02.png", "bild,label\n1,x\n2,y", "leading zeros"),
        ("1/2/a.png 2/3/b.png", "study,label\n1,x\n2,y", "a folder within it"),
        ("a/1.png b/1.png", "file,label\n1.png,x", "fits both a/1.png and b/1.png"),
        ("a.png b.png", "file,twin,label\na.png,b.png,x\nb.png,a.png,y", "both 'file' and 'twin'"),
        ("a.png B.PNG", "file,label\na.png,x\nb.png,y", "capitals"),
        ("0.png 1.png", "id,file,label\n0,1.jpg,x\n1,0.jpg,y", "their suffix"),
    ],
)
def test_a_doubtful_join_is_refused(tmp_path, names, text, cause):
    with pytest.raises(UserError, match=cause):
        with_table(touch(tmp_path / "data", names), text)


def test_the_named_column_joins_whatever_it_is_called(tmp_path):
    source = with_table(touch(tmp_path / "data", "1.png 2.png"), "weight,label\n2,x\n9,y", table_key="weight")
    assert values(source.column("label")) == [None, "x"]


def test_missing_labels_and_whole_numbers_are_alike_in_every_format(data, tmp_path):
    labels = np.array([1.0, 0.0, np.nan, 1.0])
    names = sorted(path.name for path in data.iterdir())
    until = pa.array([0, 0, 0, 2**63 - 1], pa.timestamp("us"))
    pq.write_table(pa.table({"name": names, "label": labels, "until": until}), tmp_path / "table.parquet")
    pq.write_table(pa.table({"image": [b"x"] * 4, "label": labels}), tmp_path / "images.parquet")
    files.write_hdf5(tmp_path / "images.h5", x=noise((4, 6, 5, 3)), y=labels)
    for name, separator in (("list.txt", " "), ("list.csv", ",")):
        rows = zip(names, ("1", "0", "NA", "1.0"), strict=True)
        (data / name).write_text("\n".join(map(separator.join, rows)))
    paths = tmp_path / "images.parquet", tmp_path / "images.h5", data / "list.txt", data / "list.csv"
    sources = [open_source(str(path), "data.path") for path in paths]
    sources.append(open_source(str(data), "data.path", SourceConfig(table=str(tmp_path / "table.parquet"))))
    for source in sources:
        assert values(source.column("label")) == ["1", "0", None, "1"]


def test_a_list_with_a_row_of_units_or_uneven_rows(data):
    (data / "list.csv").write_text("path,label,mass\n,name,g\n0007.png,a,1\n0008.png,b,2\n")
    assert open_source(str(data / "list.csv"), "data.path").classes == ["a", "b"]
    (data / "list.csv").write_text("path;label;patient;mass\n0007.png;a;p;1.020\n")
    with pytest.raises(UserError, match="thousands mark"):
        open_source(str(data / "list.csv"), "data.path").column("mass")
    for text, cause in (("0007.png;a\n0008.png\n", "sep=;"), ("path,mass,label\n0007.png,1,020,a\n", "more cells")):
        (data / "list.csv").write_text(text)
        with pytest.raises(UserError, match=cause):
            open_source(str(data / "list.csv"), "data.path")


@pytest.mark.parametrize("name", ["patient", "PatientID", "Subject ID", "case_id", "participant"])
def test_a_holdout_keeps_the_patients_of_a_table_a_list_and_a_source_whole(tmp_path, name):
    names = [f"{number}.png" for number in range(24)]
    patients = [f"p{number % 6}" for number in range(24)]
    data = touch(tmp_path / "data", " ".join(names))
    rows = [f"{file},{patient},{int(patient[1]) % 2}" for file, patient in zip(names, patients, strict=True)]
    text = "\n".join([f"file,{name},label", *rows])
    (data / "list.csv").write_text(text)
    pq.write_table(pa.table({"image": [b"x"] * 24, name: patients, "label": [0, 1] * 12}), tmp_path / "a.parquet")
    plain = [open_source(str(path), "data.path") for path in (data / "list.csv", tmp_path / "a.parquet")]
    for source in (with_table(data, text), *plain):
        own = np.array(values(source.column(name)))
        train, val = LabelledImages.some_of(source).split(8)
        assert len(val) == 8 and not set(own[train.indices]) & set(own[val.indices])
    assert with_table(data, text, group="image").groups() is None
    assert with_table(data, text, label=name).groups() is None


def test_patients_and_the_sources_own_groups_are_joined(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(4):
        files.write_nifti(tmp_path / f"data/{number}.nii.gz", noise((4, 4, 2), np.int16), np.eye(4))
    text = "slice,patient\n0.nii.gz#0,a\n1.nii.gz#0,a\n1.nii.gz#1,b\n2.nii.gz#1,b\n"
    assert values(with_table(tmp_path / "data", text).groups()) == ["a"] * 6 + ["(3.nii.gz)"] * 2
