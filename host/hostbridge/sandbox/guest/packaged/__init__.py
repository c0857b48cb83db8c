"""What only a guest with `sandbox.packages` holds. The plain guest is built without this folder."""
