"""A pytest plugin that writes each outcome at once, so that a later hang or crash loses none of them."""

import json
import os
from pathlib import Path

import pytest


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when != "call" and report.passed:
        return
    result = {"outcome": report.outcome, "seconds": round(report.duration, 1), **dict(report.user_properties)}
    if not report.passed:
        result["detail"] = report.longreprtext[-3000:]
    with Path(os.environ["DINOTRAIN_OUTCOMES"]).open("a") as file:
        file.write(json.dumps({report.nodeid: result}) + "\n")
