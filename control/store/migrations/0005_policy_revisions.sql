ALTER TABLE policies ADD COLUMN revision BIGINT NOT NULL DEFAULT 1;
-- The id of the key that wrote it. Null if that was not recorded.
ALTER TABLE policies ADD COLUMN author TEXT;

-- The rows of `policies` that were replaced or deleted.
CREATE TABLE policy_revisions (
    name       TEXT NOT NULL,
    revision   BIGINT NOT NULL,
    owner      TEXT NOT NULL,
    document   TEXT NOT NULL,
    author     TEXT,
    updated_at BIGINT NOT NULL,
    PRIMARY KEY (name, revision)
);
CREATE INDEX policy_revisions_by_owner ON policy_revisions (owner);
