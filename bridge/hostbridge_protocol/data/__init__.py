"""Values that JSON cannot carry, as one blob that is safe to read whoever wrote it. docs/data.md has the format."""
