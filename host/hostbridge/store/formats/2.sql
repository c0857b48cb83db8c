-- Only additions, so that no row is rewritten and a host of the earlier version that is still running can go on.
--
-- In a JSON column and in cells.code, a text of the form U+0001 + "blob:" + HASH stands for that blob of the session.
-- A message's body has `parts` in place of `text` if it has several: each a text, or an image as [media type, base64].
CREATE TABLE blobs (
    session_id TEXT NOT NULL,
    hash TEXT NOT NULL,
    data BLOB NOT NULL  -- UTF-8 with any lone surrogates kept
);
CREATE UNIQUE INDEX blobs_by_hash ON blobs (session_id, hash);
CREATE TABLE prompts (
    call_id TEXT PRIMARY KEY,  -- of model_calls
    body TEXT NOT NULL  -- JSON: settings, `system`, and either `messages` or how many of the agent's own were sent
);
CREATE INDEX model_calls_by_agent ON model_calls (agent_id);
-- A person's batch or map that has not yet succeeded as a whole.
CREATE TABLE batches (
    id TEXT PRIMARY KEY,
    key TEXT NOT NULL,  -- a hash of all that it was asked with
    session_id TEXT NOT NULL,
    started REAL NOT NULL,
    running INTEGER NOT NULL  -- also if its host stopped first
);
CREATE INDEX batches_by_key ON batches (key);
CREATE TABLE batch_items (
    batch_id TEXT NOT NULL,
    position INTEGER NOT NULL,
    agent_id TEXT,  -- in a map: the answer is that agent's
    answer BLOB,  -- in a batch: a packet holding {"answer": ...}
    PRIMARY KEY (batch_id, position)
);
