"""The titles of a report's charts."""

import json
import re
import shutil
from html import unescape

from dinotrain.objectives.terms import TERM_NAMES
from dinotrain.report.command import write_report
from dinotrain.report.metric_titles import SCORES, SECTIONS, TRAINING_SECTIONS
from tests.support.pages import Page
from tests.support.paths import ROOT


def test_every_chart_has_its_own_title_above_the_name_in_the_logs(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/run_format_1", tmp_path / "run")
    name = "<script>{0}"
    logged = [*TERM_NAMES, f"ext/{name}", f"ext_weight/{name}", f"grad_norm_ext_{name}", f"passes/{name}"]
    for section in TRAINING_SECTIONS:
        logged += section.titles
    (run / "metrics.jsonl").write_text(json.dumps(dict.fromkeys(["step", "skipped", *logged], 1)) + "\n")
    (run / "eval.jsonl").write_text(json.dumps(dict.fromkeys(["step", *SCORES.titles], 1)) + "\n")

    path = write_report([str(run)])
    captions = re.findall(r"<figcaption>([^<]*)</figcaption><small><code>([^<]*)</code></small><svg", path.read_text())
    titles = {unescape(metric): unescape(title) for title, metric in captions}
    page = Page(path)
    assert set(titles) == {*logged, *SCORES.titles}
    assert len(set(titles.values())) == page.tags.count("svg")
    assert all("_" not in title for title in titles.values())
    assert titles["teacher_entropy_cls"] == "Teacher entropy, CLS (nats)"
    assert titles[f"passes/{name}"] == f"Passes over {name} (epochs)" and "script" not in page.tags
    assert all(section.note in page.text for section in SECTIONS)
