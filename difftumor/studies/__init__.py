"""One study per paper: data, models and methods joined into tables and a page."""
