-- Times are Unix milliseconds.

CREATE TABLE settings (
    name  TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE api_keys (
    hash       TEXT PRIMARY KEY,
    created_at BIGINT NOT NULL
);

CREATE TABLE secrets (
    name       TEXT PRIMARY KEY,
    hosts      TEXT NOT NULL,
    source     TEXT NOT NULL,
    sealed     TEXT NOT NULL,
    updated_at BIGINT NOT NULL
);

CREATE TABLE policies (
    name       TEXT PRIMARY KEY,
    document   TEXT NOT NULL,
    updated_at BIGINT NOT NULL
);

CREATE TABLE versions (
    id      TEXT PRIMARY KEY,
    parent  TEXT REFERENCES versions (id),
    sandbox TEXT,
    listed  BIGINT NOT NULL,
    details TEXT NOT NULL
);
CREATE INDEX versions_by_parent ON versions (parent);
CREATE INDEX versions_by_sandbox ON versions (sandbox);

CREATE TABLE templates (
    name        TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    variant     TEXT NOT NULL,
    definition  TEXT NOT NULL,
    version     TEXT NOT NULL REFERENCES versions (id),
    created_at  BIGINT NOT NULL,
    PRIMARY KEY (name, fingerprint, variant)
);
CREATE INDEX templates_by_version ON templates (version);

CREATE TABLE sandboxes (
    id            TEXT PRIMARY KEY,
    name          TEXT UNIQUE,
    version       TEXT NOT NULL REFERENCES versions (id),
    -- 1 while a worker may hold changes that `version` lacks.
    running       BIGINT NOT NULL,
    settings      TEXT NOT NULL,
    policy        TEXT NOT NULL,
    egress        TEXT NOT NULL,
    traffic_token TEXT NOT NULL,
    access_token  TEXT NOT NULL,
    created_at    BIGINT NOT NULL
);
CREATE INDEX sandboxes_by_version ON sandboxes (version);

-- The latest sandboxes that ended, so that their log records can still be found and learned from.
CREATE TABLE former_sandboxes (
    id       TEXT PRIMARY KEY,
    name     TEXT,
    policy   TEXT NOT NULL,
    ended_at BIGINT NOT NULL
);
CREATE INDEX former_sandboxes_by_time ON former_sandboxes (ended_at);
