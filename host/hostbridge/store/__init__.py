"""What hosts have done, in one SQLite database that is private to the user."""
