"""What happens to gradients after the backward: optimizers, steps, clears and updates by hand."""
