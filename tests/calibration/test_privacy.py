"""A result is published, and the name of the data that it was calibrated on may be private."""

from runs import all_bytes, quantize
from tiny import save_tiny


def test_no_file_of_a_result_names_the_calibration_file(save, tmp_path):
    data = save("patients.csv", "Export\nid,text\n1,The café opens at nine.\n".encode("cp1252"))
    report = quantize(save_tiny(tmp_path / "source"), tmp_path / "out", calib=data, effort="awq")
    assert report["calibration"]["origin"] == "a local file"
    assert not any(b"patients" in content for content in all_bytes(tmp_path / "out").values())
