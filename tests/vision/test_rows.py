import json

from pictures import picture
from tiny_vlm import save_tiny_vlm

from saliq.calibration.media import Media
from saliq.calibration.samples import Illustrated
from saliq.vision.rows import Showing


def test_a_template_that_prints_the_date_gives_the_same_row_every_day(tmp_path):
    file = save_tiny_vlm(tmp_path) / "chat_template.json"
    template = "{{ strftime_now('%d %b %Y') }}" + json.loads(file.read_text())["chat_template"]
    file.write_text(json.dumps({"chat_template": template}))
    showing = Showing(tmp_path, False, 99, None, {})
    sample = Illustrated([{"role": "user", "content": [Media("image", picture()), "Hi"]}], True)
    assert showing.viewer.tokenizer.decode(showing.prompt(sample).ids).startswith("01 Jan 2025")
