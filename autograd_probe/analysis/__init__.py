"""Folds events into bounded state, from which a report can be built at any moment. Plain Python, without torch."""
