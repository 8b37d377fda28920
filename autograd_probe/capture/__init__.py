"""The only code that touches torch: it turns live objects into the plain records of `events`."""

OLDEST_TORCH = (2, 8)


def require_supported_torch() -> None:
    """Before the rest of this package is imported, which an older torch might not survive."""
    import torch

    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
        raise RuntimeError(f"autograd_probe needs torch 2.8 or later, and this is torch {torch.__version__}")
