"""The invasion study."""
