-- A listing then reads no definition, which can be large.
CREATE INDEX template_heads ON templates (variant, name, fingerprint, version, created_at);
