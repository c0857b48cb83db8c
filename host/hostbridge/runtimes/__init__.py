"""Long-lived places to run cells."""
