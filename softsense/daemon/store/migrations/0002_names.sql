-- Standard terms for tables and columns. The files that sort before this one use the earlier names.
ALTER TABLE reserves RENAME TO standby_models;
ALTER TABLE standby_models RENAME COLUMN who TO user;
ALTER TABLE monitors RENAME COLUMN position TO checkpoint;
ALTER TABLE recent_blocks RENAME COLUMN rows TO row_count;
ALTER TABLE recent_blocks RENAME COLUMN opinions TO tag_residuals;
ALTER TABLE merged_blocks RENAME COLUMN rows TO row_count;
ALTER TABLE merged_blocks RENAME COLUMN opinions TO tag_residuals;
ALTER TABLE labs RENAME COLUMN who TO user;
ALTER TABLE labs RENAME COLUMN taken TO applied_time;
ALTER TABLE requests RENAME COLUMN who TO user;
ALTER TABLE requests RENAME COLUMN refusal TO rejection_reason;
ALTER TABLE rejections RENAME COLUMN what TO description;

DROP INDEX labs_taken;
CREATE INDEX labs_applied ON labs (monitor, applied_time, available);
