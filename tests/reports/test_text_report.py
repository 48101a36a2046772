"""Alignment and escaping in text reports."""

import numpy as np
import pytest

from minibert import format_report
from minibert.reports.metrics import compute_classification_metrics
from minibert.reports.text_report import get_display_width


@pytest.fixture
def report():
    class_names = ["体育新闻", "a", "\x1b[2J"]
    return format_report(compute_classification_metrics(np.array([0, 1, 2]), np.array([0, 1, 1]), class_names))


def test_format_report_aligns_chinese_labels(report):
    for table in report.split("\n\n")[1:]:
        widths = {len(line.encode("gbk")) for line in table.splitlines()}  # GBK has two bytes for a wide character
        assert len(widths) == 1


def test_format_report_escapes_control_characters(report):
    assert "\x1b" not in report


def test_display_width_excludes_combining_characters():
    assert get_display_width("e\u0301") == 1
