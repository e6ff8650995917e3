"""PDEs and ODEs that are stated by their terms, and their designs. No biology."""
