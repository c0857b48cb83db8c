"""Plain text and HTML for notebooks, terminals and exported pages. Whatever others wrote stays text."""
