"""NaN and infinity in losses and gradients, and where they began."""
