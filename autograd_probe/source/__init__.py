"""What the user's source says about a recorded line. Plain Python: nothing here touches torch."""
