"""What a graph says about losses: their terms, and what each reaches. Worked out once for each form of graph."""
