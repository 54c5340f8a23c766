-- PostgreSQL only. Run once, when the database becomes a cluster's.

CREATE FUNCTION postern_now() RETURNS BIGINT LANGUAGE sql AS
    'SELECT (extract(epoch FROM clock_timestamp()) * 1000)::BIGINT';

-- Readers ask which writers have committed since their last snapshot. Serial numbers would not
-- do, since transactions commit out of their order.
CREATE TABLE changes (
    writer  XID8 NOT NULL DEFAULT pg_current_xact_id(),
    made_at BIGINT NOT NULL DEFAULT postern_now(),
    kind    TEXT NOT NULL,
    key     TEXT NOT NULL
);
CREATE INDEX changes_by_writer ON changes (writer);
CREATE INDEX changes_by_time ON changes (made_at);

CREATE FUNCTION postern_note_change() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    changed JSONB := CASE TG_OP WHEN 'DELETE' THEN to_jsonb(OLD) ELSE to_jsonb(NEW) END;
BEGIN
    INSERT INTO changes (kind, key) VALUES (TG_ARGV[0], COALESCE(changed ->> TG_ARGV[1], ''));
    NOTIFY postern_changes;
    RETURN NULL;
END $$;

CREATE TRIGGER note_change AFTER INSERT OR DELETE
    OR UPDATE OF node, version, running, settings, policy, traffic_token, access_token
    ON sandboxes FOR EACH ROW EXECUTE FUNCTION postern_note_change('sandbox', 'id');
CREATE TRIGGER note_change AFTER INSERT OR DELETE OR UPDATE
    ON guards FOR EACH ROW EXECUTE FUNCTION postern_note_change('sandbox', 'id');
CREATE TRIGGER note_change AFTER INSERT OR DELETE OR UPDATE
    ON versions FOR EACH ROW EXECUTE FUNCTION postern_note_change('version', 'id');
CREATE TRIGGER note_change AFTER INSERT OR DELETE OR UPDATE
    ON policies FOR EACH ROW EXECUTE FUNCTION postern_note_change('policy', 'name');
CREATE TRIGGER note_change AFTER INSERT OR DELETE OR UPDATE
    ON secrets FOR EACH ROW EXECUTE FUNCTION postern_note_change('secret', 'name');
CREATE TRIGGER note_change AFTER INSERT OR DELETE OR UPDATE
    ON accounts FOR EACH ROW EXECUTE FUNCTION postern_note_change('account', 'owner');
CREATE TRIGGER note_change AFTER INSERT OR DELETE
    ON api_keys FOR EACH ROW EXECUTE FUNCTION postern_note_change('key', 'id');

CREATE FUNCTION postern_loosen_place() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' OR NEW.place IS DISTINCT FROM OLD.place THEN
        INSERT INTO loose_places (place, since) VALUES (OLD.place, postern_now());
    END IF;
    RETURN NULL;
END $$;

CREATE TRIGGER loosen_place AFTER DELETE OR UPDATE OF place
    ON versions FOR EACH ROW WHEN (OLD.place IS NOT NULL) EXECUTE FUNCTION postern_loosen_place();
