"""Reading tables and images, and writing result folders."""
