"""Skills: folders of instructions and Python for agents."""
