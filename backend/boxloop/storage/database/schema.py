"""The tables, as the migrations that create them. A released migration never changes.

Stored names that differ from the Python names:

- Tables: `facts` holds the checkpoints, `assessments` the acquisition features, `efforts` the correction counts,
  `prelabels` the pre-annotations and `likeness` the similarities.
- Columns of `tasks`: `lot` is the shuffle key, `control` marks a random sample, `wanted` a pending pre-annotation,
  `row_id` and `row_version` belong to the queue prediction, and `pictures` has each image's content hash and size.
- The state `open` means unlabeled.
"""

import sqlite3

from boxloop_model.errors import BoxloopError

FIRST_SCHEMA = """
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS tasks (
    id INTEGER PRIMARY KEY,
    state TEXT NOT NULL,            -- open, labeled or skipped
    lot INTEGER NOT NULL,           -- the place in the random order
    row_id INTEGER, generation INTEGER, rank INTEGER,
    row_version INTEGER,            -- the model whose boxes the queue row holds
    control INTEGER NOT NULL DEFAULT 0,
    wanted INTEGER NOT NULL DEFAULT 0,  -- Label Studio asked for its boxes, and time ran out
    error TEXT, retry_at REAL,
    assessed_version INTEGER,       -- the model that made its entry in assessments
    pictures TEXT, results TEXT,
    sources TEXT NOT NULL           -- last, because data URIs make it long
);
CREATE TABLE IF NOT EXISTS assessments (id INTEGER PRIMARY KEY, notes BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS by_lot ON tasks (state, lot);
CREATE INDEX IF NOT EXISTS by_place ON tasks (state, generation DESC, rank);
CREATE INDEX IF NOT EXISTS by_retry ON tasks (retry_at) WHERE retry_at IS NOT NULL;
CREATE TRIGGER IF NOT EXISTS new_image AFTER UPDATE OF sources ON tasks WHEN new.sources != old.sources BEGIN
    UPDATE tasks SET pictures = NULL, error = NULL, retry_at = NULL, assessed_version = NULL, row_version = NULL
        WHERE id = new.id;
    DELETE FROM assessments WHERE id = new.id;
END;
CREATE TRIGGER IF NOT EXISTS gone AFTER DELETE ON tasks BEGIN DELETE FROM assessments WHERE id = old.id; END;
PRAGMA user_version = 1;
"""
SECOND_SCHEMA = """
CREATE TABLE IF NOT EXISTS efforts (
    id INTEGER PRIMARY KEY, accepted, moved, relabeled, deleted, drawn, boxes, shown, seconds
);
CREATE TABLE IF NOT EXISTS claims (id INTEGER PRIMARY KEY);  -- tasks that some worker is assessing
CREATE TABLE IF NOT EXISTS prelabels (id INTEGER PRIMARY KEY, stamp TEXT, results TEXT);
CREATE TABLE IF NOT EXISTS likeness (id INTEGER PRIMARY KEY, score REAL NOT NULL);
CREATE INDEX IF NOT EXISTS by_generation ON tasks (generation, rank) WHERE generation NOT NULL;
CREATE INDEX IF NOT EXISTS by_error ON tasks (id) WHERE error NOT NULL;
CREATE TRIGGER IF NOT EXISTS all_gone AFTER DELETE ON tasks BEGIN
    DELETE FROM efforts WHERE id = old.id;
    DELETE FROM likeness WHERE id = old.id;
    DELETE FROM prelabels WHERE id = old.id;
END;
CREATE TRIGGER IF NOT EXISTS closed AFTER UPDATE OF state ON tasks WHEN new.state != 'open' BEGIN
    DELETE FROM assessments WHERE id = new.id;
    DELETE FROM prelabels WHERE id = new.id;
    UPDATE tasks SET assessed_version = NULL WHERE id = new.id;
END;
DELETE FROM facts WHERE name = 'sync';  -- so that the next cycle reads the effort of earlier annotations
PRAGMA user_version = 2;
"""
THIRD_SCHEMA = """
ALTER TABLE tasks ADD COLUMN transient_failures INTEGER NOT NULL DEFAULT 0;  -- 0 if `error` is permanent
ALTER TABLE tasks ADD COLUMN annotated_at REAL;
ALTER TABLE tasks ADD COLUMN is_conflict INTEGER NOT NULL DEFAULT 0;
CREATE INDEX by_conflict ON tasks (id) WHERE is_conflict;
CREATE TRIGGER new_image_similarity AFTER UPDATE OF sources ON tasks WHEN new.sources != old.sources BEGIN
    DELETE FROM likeness WHERE id = new.id;
END;
DELETE FROM facts WHERE name = 'sync';  -- so that the next cycle fills the new columns
PRAGMA user_version = 3;
"""
FOURTH_SCHEMA = """
CREATE TABLE rankings (id INTEGER PRIMARY KEY, confidence REAL, score REAL, measure TEXT, reason TEXT);
INSERT INTO rankings (id, score, measure, reason)
    SELECT tasks.id, json_extract(entry.value, '$[2]'), json_extract(entry.value, '$[1]'), entry.value
    FROM json_each((SELECT value FROM facts WHERE name = 'reasons' AND json_valid(value))) AS entry
    CROSS JOIN tasks ON tasks.id = entry.key WHERE entry.type = 'array' AND state = 'open';
CREATE TRIGGER ranked_task_deleted AFTER DELETE ON tasks BEGIN DELETE FROM rankings WHERE id = old.id; END;
CREATE TRIGGER ranked_task_changed AFTER UPDATE OF state, sources ON tasks
    WHEN new.state != 'open' OR new.sources != old.sources BEGIN
    DELETE FROM rankings WHERE id = new.id;
END;
-- Queue scores have a new scale, so the next cycle must start a generation and not continue the newest one.
UPDATE tasks SET row_version = NULL WHERE state = 'open' AND generation = (SELECT max(generation) FROM tasks);
DELETE FROM facts WHERE name IN ('reasons', 'settled');
PRAGMA user_version = 4;
"""
FIFTH_SCHEMA = """
-- The Unix time from which a worker may scan the task, or NULL once it is scanned.
ALTER TABLE tasks ADD COLUMN scan_due_at REAL DEFAULT 0;
ALTER TABLE tasks ADD COLUMN has_scan_failed INTEGER NOT NULL DEFAULT 0;
CREATE INDEX by_scan ON tasks (scan_due_at, lot, state, has_scan_failed)
    WHERE scan_due_at NOT NULL AND state != 'skipped';
-- The tasks that the scan has made candidates. Replaced ones stay, so that they are not selected again at once.
CREATE TABLE selections (id INTEGER PRIMARY KEY, is_active INTEGER NOT NULL, labeled_count INTEGER NOT NULL);
CREATE INDEX by_activity ON selections (id) WHERE is_active;
CREATE TRIGGER selected_task_deleted AFTER DELETE ON tasks BEGIN DELETE FROM selections WHERE id = old.id; END;
CREATE TRIGGER new_image_scan AFTER UPDATE OF sources ON tasks WHEN new.sources != old.sources BEGIN
    UPDATE tasks SET scan_due_at = 0, has_scan_failed = 0 WHERE id = new.id;
    DELETE FROM selections WHERE id = new.id;
END;
PRAGMA user_version = 5;
"""
MIGRATIONS = (FIRST_SCHEMA, SECOND_SCHEMA, THIRD_SCHEMA, FOURTH_SCHEMA, FIFTH_SCHEMA)


def migrate_schema(connection: sqlite3.Connection, file_name: str) -> None:
    """Apply the missing migrations in one transaction. `connection` must be in autocommit mode."""

    def get_version() -> int:
        return int(connection.execute("PRAGMA user_version").fetchone()[0])

    if get_version() > len(MIGRATIONS):
        raise BoxloopError(f"{file_name} is from a newer boxloop. Upgrade, or move the file away.")
    if get_version() < len(MIGRATIONS):
        connection.execute("BEGIN IMMEDIATE")
        for script in MIGRATIONS[get_version() :]:  # read again under the lock: another process may have migrated
            connection.executescript(script)
        connection.execute("COMMIT")
