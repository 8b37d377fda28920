"""Each backward: its graph, its deposits, and why it failed."""
