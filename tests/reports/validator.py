"""An independent check of DICOM objects."""

import re
import shutil
import subprocess

import pytest


def validator_errors(files):
    if not shutil.which("dciodvfy"):
        pytest.skip("needs dicom3tools")
    said = [
        subprocess.run(["dciodvfy", file], capture_output=True).stderr.decode(errors="replace")
        for file in files
    ]
    assert said
    assert all(re.search("^(ComprehensiveSR|SCImage)$", text, re.MULTILINE) for text in said)
    return re.findall("^(?:Error|Abort).*", "".join(said), re.MULTILINE)


def texts(dataset, keyword="TextValue"):
    return [str(each.value) for each in dataset.iterall() if each.keyword == keyword]


def figures(report):
    """A Structured Report's measurements, by code."""
    return {
        item.ConceptNameCodeSequence[0].CodeValue: item.MeasuredValueSequence[0].NumericValue
        for element in report.iterall()
        if element.keyword == "ContentSequence"
        for item in element.value
        if item.ValueType == "NUM"
    }
