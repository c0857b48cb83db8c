"""The typed values that pass between the layers."""
