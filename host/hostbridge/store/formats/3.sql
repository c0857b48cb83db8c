-- Only additions, as in format 2.
--
-- An agent has a row for each stretch of work: its task, each later message, a resume.
CREATE TABLE sources (
    agent_id TEXT NOT NULL,
    time REAL NOT NULL,
    body TEXT NOT NULL  -- JSON, or the blob that holds it: its `options`, and the SHA-256 of each of its `templates`
);
CREATE INDEX sources_by_agent ON sources (agent_id);
-- Why an attempt at a model call got no reply, or why a prompt of `rlm.llm` was left with no answer in the end.
CREATE TABLE failures (
    agent_id TEXT NOT NULL,
    call_id TEXT,  -- of model_calls, for an attempt
    time REAL NOT NULL,
    body TEXT NOT NULL  -- JSON: `code` and `message`, and for a prompt its `position` and the `prompt`
);
CREATE INDEX failures_by_agent ON failures (agent_id, call_id);
