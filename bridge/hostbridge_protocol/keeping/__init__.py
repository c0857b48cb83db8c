"""What an agent's runtime does for its host between cells: it takes, copies, saves and loads its variables."""

# A kernel gets an operation in a shell message. The request and the reply are each a packet in the one buffer.
REQUEST, REPLY = "host_operation_request", "host_operation_reply"
# While it saves or loads, a runtime exchanges pieces with the host in requests of this type. They belong to that
# operation, so the host answers them at no other time.
STEP = "variables.step"
PIECE = 1 << 19  # a step then fits in the least that a guest may be allowed to send
MOST_FILES = 2000
MOST_CHANGED = 1000  # that one cell lists
MOST_VARIABLES = 10_000
LONGEST_NAME = 200
