-- Each file here brings a store to its version from the one before. Times are Unix seconds; JSON columns hold JSON text.
CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    created REAL NOT NULL,
    settings TEXT NOT NULL,  -- JSON: the model and limits that a resume keeps
    seconds REAL NOT NULL DEFAULT 0  -- spent against budget.seconds
);
CREATE INDEX sessions_by_time ON sessions (created);
CREATE TABLE agents (
    id TEXT PRIMARY KEY,
    session_id TEXT NOT NULL,
    parent_id TEXT,
    name TEXT NOT NULL,
    task TEXT,  -- JSON; NULL for the person
    status TEXT NOT NULL,
    deleted INTEGER NOT NULL,
    started REAL NOT NULL,
    ended REAL,
    answer BLOB,  -- a packet holding {"answer": ...}
    error TEXT  -- JSON
);
CREATE INDEX agents_by_session ON agents (session_id);
CREATE TABLE messages (
    agent_id TEXT NOT NULL,
    time REAL NOT NULL,
    body TEXT NOT NULL  -- JSON
);
CREATE INDEX messages_by_agent ON messages (agent_id);
CREATE TABLE cells (
    agent_id TEXT NOT NULL,
    number INTEGER NOT NULL,
    call_id TEXT,
    code TEXT NOT NULL,
    status TEXT NOT NULL,  -- `running` if the host stopped first
    started REAL NOT NULL,
    ended REAL,
    outputs TEXT NOT NULL,  -- JSON, in the notebook format
    PRIMARY KEY (agent_id, number)
);
-- A writing call has a row from before its dispatch, and a second one once it is settled.
CREATE TABLE receipts (
    session_id TEXT NOT NULL,
    agent_id TEXT,
    run_id TEXT,
    time REAL NOT NULL,
    capability TEXT NOT NULL,
    call_id TEXT NOT NULL,
    outcome TEXT NOT NULL,
    dispatched INTEGER NOT NULL,
    code TEXT,
    arguments_sha256 TEXT,
    result_sha256 TEXT
);
CREATE INDEX receipts_by_session ON receipts (session_id);
-- Written before dispatch with the reservation as unconfirmed usage, and replaced once settled.
CREATE TABLE model_calls (
    id TEXT PRIMARY KEY,
    session_id TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    model TEXT NOT NULL,
    request_key TEXT NOT NULL,
    started REAL NOT NULL,
    ended REAL,
    usage TEXT NOT NULL,  -- JSON
    reply TEXT  -- JSON; NULL if the call failed
);
CREATE INDEX model_calls_by_session ON model_calls (session_id);
CREATE INDEX model_calls_by_key ON model_calls (request_key);
CREATE TABLE state (
    agent_id TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,  -- JSON
    PRIMARY KEY (agent_id, key)
);
CREATE TABLE notes (
    version INTEGER PRIMARY KEY,
    scope TEXT NOT NULL,  -- `global`, or a session's id
    created REAL NOT NULL,
    text TEXT NOT NULL,
    rolled_back INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX notes_by_scope ON notes (scope);
