"""What people are shown of agents: live, and from the store."""
