-- A name that an owner other than `default` chose is stored as OWNER/NAME.

-- Both are null for the gateway's own admin key.
ALTER TABLE api_keys ADD COLUMN id TEXT;
ALTER TABLE api_keys ADD COLUMN details TEXT;
CREATE UNIQUE INDEX api_keys_by_id ON api_keys (id);

ALTER TABLE secrets ADD COLUMN details TEXT NOT NULL DEFAULT '{}';
ALTER TABLE former_sandboxes ADD COLUMN owner TEXT NOT NULL DEFAULT 'default';

CREATE TABLE accounts (
    owner   TEXT PRIMARY KEY,
    details TEXT NOT NULL
);

CREATE TABLE audit (
    number BIGINT PRIMARY KEY,
    key_id TEXT NOT NULL,
    owner  TEXT NOT NULL,
    entry  TEXT NOT NULL
);
CREATE INDEX audit_by_key ON audit (key_id, number);

-- These names are now built in or reserved.
UPDATE templates SET name = name || '-own'
WHERE name IN ('code-interpreter', 'code-interpreter-v1', 'aliases', 'tags');
