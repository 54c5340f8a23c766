-- All of this stays empty or null unless several gateways share the database.

CREATE TABLE nodes (
    id          TEXT PRIMARY KEY,
    address     TEXT NOT NULL,
    -- Names the process that holds the lease. Empty once it has given the lease up.
    incarnation TEXT NOT NULL,
    -- By the database's clock.
    expires_at  BIGINT NOT NULL,
    draining    BIGINT NOT NULL,
    free_memory BIGINT NOT NULL,
    details     TEXT NOT NULL
);

-- The only node that may run or change it. Null while it passes from one to the next.
ALTER TABLE sandboxes ADD COLUMN node TEXT;
ALTER TABLE sandboxes ADD COLUMN recovery TEXT;
CREATE INDEX sandboxes_by_node ON sandboxes (node);

-- The node that wrote its layer, and where in the bucket that is once uploaded.
ALTER TABLE versions ADD COLUMN node TEXT;
ALTER TABLE versions ADD COLUMN place TEXT;
CREATE INDEX versions_by_place ON versions (place);

-- Each node has an admin key of its own.
ALTER TABLE api_keys ADD COLUMN node TEXT;

-- Guarded commands, so that other nodes can find them.
CREATE TABLE guards (
    id            TEXT PRIMARY KEY,
    name          TEXT,
    node          TEXT NOT NULL,
    settings      TEXT NOT NULL,
    policy        TEXT NOT NULL,
    traffic_token TEXT NOT NULL,
    access_token  TEXT NOT NULL,
    created_at    BIGINT NOT NULL
);

-- State that only a lost node has: `version`, and whatever ran on from it.
CREATE TABLE strandings (
    sandbox TEXT NOT NULL,
    node    TEXT NOT NULL,
    version TEXT NOT NULL REFERENCES versions (id),
    running BIGINT NOT NULL,
    PRIMARY KEY (sandbox, node)
);
CREATE INDEX strandings_by_version ON strandings (version);

-- Places in the bucket that no version has. Without an uploader, a place is garbage.
CREATE TABLE loose_places (
    place    TEXT PRIMARY KEY,
    uploader TEXT,
    since    BIGINT NOT NULL
);

-- The node that remembers a series of requests, such as one owner's builds.
CREATE TABLE affinities (
    subject TEXT PRIMARY KEY,
    node    TEXT NOT NULL,
    used_at BIGINT NOT NULL
);
