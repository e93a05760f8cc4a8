"""The job of `saliq quantize`. `job.py` has it on one page."""
