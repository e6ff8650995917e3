"""Step 2 of reading a table: from a grid of cells in any arrangement to one long table."""
