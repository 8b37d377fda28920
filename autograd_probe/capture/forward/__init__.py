"""What the forward does: its operations, modules, writes and cuts."""
