-- Times are nanoseconds since 1970, UTC. `time` is the plant's; `recorded` is this machine's clock.

-- Tells this store's backups from those of others in the same folder.
CREATE TABLE identity AS SELECT lower(hex(randomblob(4))) AS id;

-- Each candidate, and every model that has been live, as the bytes of its file.
CREATE TABLE models (version TEXT PRIMARY KEY, was_live INTEGER NOT NULL, file BLOB NOT NULL);

-- Where each monitor stands. It changes with every batch, so the large snapshot is kept apart.
CREATE TABLE monitors (name TEXT PRIMARY KEY, model TEXT NOT NULL, position BLOB NOT NULL);

-- Where each source's next poll starts. A source with other settings has no cursor yet.
CREATE TABLE cursors (monitor TEXT NOT NULL, source TEXT NOT NULL, cursor BLOB NOT NULL, PRIMARY KEY (monitor, source));

-- The engine's state after the row at `time`. Later blocks are stepped through again at a restart.
CREATE TABLE snapshots (monitor TEXT PRIMARY KEY, time INTEGER NOT NULL, state BLOB NOT NULL);

-- The candidate that runs in shadow, and the model that was live before, each with its state after the row at `time`.
-- A candidate's own blocks, events and alarms are stored under the monitor "NAME/candidate".
CREATE TABLE reserves (
    monitor TEXT NOT NULL, role TEXT NOT NULL, model TEXT NOT NULL, time INTEGER NOT NULL,
    who TEXT NOT NULL, recorded INTEGER NOT NULL, failure TEXT NOT NULL, state BLOB,
    PRIMARY KEY (monitor, role)
);

-- A block is a run of rows, by column and compressed. Live rows come one to a block, and wait here until they
-- are merged. In so small a table a fleet's rows share pages, so that a commit writes few.
CREATE TABLE recent_blocks (
    monitor TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL, rows INTEGER NOT NULL,
    model TEXT NOT NULL, results BLOB NOT NULL, inputs BLOB NOT NULL, opinions BLOB NOT NULL
);
CREATE UNIQUE INDEX recent_blocks_in_time ON recent_blocks (monitor, last);

CREATE TABLE merged_blocks (
    monitor TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL, rows INTEGER NOT NULL,
    model TEXT NOT NULL, results BLOB NOT NULL, inputs BLOB NOT NULL, opinions BLOB NOT NULL
);
CREATE UNIQUE INDEX merged_blocks_in_time ON merged_blocks (monitor, last);

-- A query that orders by `last` must also select it, or SQLite sorts all of the monitor's blocks.
-- Nor may it aggregate, or SQLite reads all their blobs.
CREATE VIEW blocks AS SELECT * FROM merged_blocks UNION ALL SELECT * FROM recent_blocks;

-- The tags that deviate most, on each abnormal row.
CREATE TABLE contributions (
    monitor TEXT NOT NULL, time INTEGER NOT NULL, tag TEXT NOT NULL,
    deviation REAL NOT NULL, observed REAL, expected REAL,
    PRIMARY KEY (monitor, time, tag)
) WITHOUT ROWID;

-- `who` is empty for a result from a source. `taken` is the first row of the block that it went into the engine with.
CREATE TABLE labs (
    number INTEGER PRIMARY KEY, monitor TEXT NOT NULL, target TEXT NOT NULL, time INTEGER NOT NULL,
    available INTEGER NOT NULL, value, qualifier TEXT NOT NULL, who TEXT NOT NULL, recorded INTEGER NOT NULL,
    taken INTEGER
);
CREATE INDEX labs_in_time ON labs (monitor, time);
CREATE INDEX labs_taken ON labs (monitor, taken, available);
CREATE INDEX labs_in_order ON labs (monitor, number);

CREATE TABLE events (
    number INTEGER PRIMARY KEY, monitor TEXT NOT NULL, time INTEGER NOT NULL, id TEXT NOT NULL,
    kind TEXT NOT NULL, change TEXT NOT NULL, tag TEXT NOT NULL, message TEXT NOT NULL, priority TEXT NOT NULL
);
CREATE INDEX events_in_order ON events (monitor, number);

-- The events again, folded into one row for each alarm.
CREATE TABLE alarms (
    monitor TEXT NOT NULL, id TEXT NOT NULL, kind TEXT NOT NULL, tag TEXT NOT NULL, message TEXT NOT NULL,
    priority TEXT NOT NULL, raised INTEGER NOT NULL, cleared INTEGER, acknowledged INTEGER, shelved INTEGER,
    PRIMARY KEY (monitor, id)
);
CREATE INDEX alarms_standing ON alarms (monitor) WHERE cleared IS NULL;

-- What people asked for, and why not if it was refused.
CREATE TABLE requests (
    id TEXT PRIMARY KEY, monitor TEXT NOT NULL, recorded INTEGER NOT NULL, who TEXT NOT NULL,
    request BLOB NOT NULL, refusal TEXT NOT NULL
);
CREATE INDEX requests_in_time ON requests (monitor, recorded);

-- How far each output has got. All that lies beyond these marks is still to be delivered.
CREATE TABLE outbox (
    output TEXT NOT NULL, monitor TEXT NOT NULL,
    time INTEGER NOT NULL, event INTEGER NOT NULL, lab INTEGER NOT NULL,
    PRIMARY KEY (output, monitor)
) WITHOUT ROWID;

CREATE TABLE rejections (
    output TEXT NOT NULL, monitor TEXT NOT NULL, recorded INTEGER NOT NULL, what TEXT NOT NULL, reason TEXT NOT NULL
);

-- The running daemon's last report on itself.
CREATE TABLE health (id INTEGER PRIMARY KEY CHECK (id = 1), report BLOB NOT NULL);
