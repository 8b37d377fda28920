"""Names the line behind each PyTorch autograd error, and shows which loss trains what."""

from typing import Any

from autograd_probe.context import probe
from autograd_probe.files import load
from autograd_probe.report import Finding, Report

__version__ = "0.1.0"
__all__ = ["Finding", "Report", "load", "probe"]


def load_ipython_extension(ipython: Any) -> None:
    """For `%load_ext autograd_probe`."""
    from autograd_probe import magic

    magic.load_ipython_extension(ipython)
