"""Uploading a result to the Hugging Face Hub."""

from saliq.publishing.api import push

__all__ = ["push"]
