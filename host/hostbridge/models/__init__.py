"""Model calls: the providers, and the one ledger that every call is paid from."""
