import re
from fractions import Fraction

import pytest

from corpus import audit, generation


def test_the_packaged_part_is_what_the_script_writes():
    assert generation.FILE.read_text(encoding="utf-8") == generation.generate()


def test_the_generated_arithmetic_is_right():
    sums = re.findall(r"(?:^|[a-z] ) *(\d[\d +*/()-]+) = (\d+)[. \n]", generation.generate(), re.M)
    sums = [(left, right) for left, right in sums if re.search(r"\d [+*]", left)]
    assert len(sums) >= 12
    assert [Fraction(eval(left)) for left, _ in sums] == [int(right) for _, right in sums]


@pytest.mark.slow
def test_no_document_repeats_another_or_a_held_out_one():
    assert audit.faults(audit.texts(held_out=False), audit.texts(held_out=True)) == []


def test_the_audit_finds_a_copy_and_a_leak():
    first, second, third = audit.texts(held_out=False)["prose"][:3]
    calibration = {"prose": [first, second + third[200:320]], "code": [first[:900].upper()]}
    found = audit.faults(calibration, {"prose": [third]})
    assert [fault.split(":")[0] for fault in found] == [
        "Near-duplicates",
        "Held-out text is calibrated on",
    ]
