"""The Model Context Protocol, on its official SDK: clients of other servers, and a server for the sandbox."""
