-- Runs of steps that were `unknown` for lack of readings, and that a backfill may still fill.
CREATE TABLE gaps (
    monitor TEXT NOT NULL, first INTEGER NOT NULL, last INTEGER NOT NULL,
    scored_count INTEGER NOT NULL, filled_time INTEGER, is_pending INTEGER NOT NULL,
    PRIMARY KEY (monitor, first)
) WITHOUT ROWID;

-- For each gap, a snapshot of the engine from before it. Backfill is scored from there.
CREATE TABLE gap_snapshots (
    monitor TEXT NOT NULL, time INTEGER NOT NULL, state BLOB NOT NULL, PRIMARY KEY (monitor, time)
);

-- The late samples of each gap, in buckets of time that end at `last`. `gap` is the gap's `first`.
CREATE TABLE gap_samples (
    monitor TEXT NOT NULL, gap INTEGER NOT NULL, last INTEGER NOT NULL, samples BLOB NOT NULL,
    PRIMARY KEY (monitor, gap, last)
);
