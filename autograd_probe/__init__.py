"""Names the line behind each PyTorch autograd error, and shows which loss trains what."""

from autograd_probe.files import load
from autograd_probe.report import Finding, Report

__version__ = "0.1.0"
__all__ = ["Finding", "Report", "load"]
