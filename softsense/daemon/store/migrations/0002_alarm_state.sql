-- `state` and `shelved_until` are copies of the alarm manager's. An alarm that no manager holds is 'normal'.
-- `owner` is the manager that holds it: the monitor's engine, or the daemon for the alarm on a failed monitor.
ALTER TABLE alarms ADD COLUMN state TEXT NOT NULL DEFAULT 'normal';
ALTER TABLE alarms ADD COLUMN shelved_until INTEGER;
ALTER TABLE alarms ADD COLUMN owner TEXT NOT NULL DEFAULT 'engine';
UPDATE alarms SET owner = 'daemon' WHERE id LIKE 'failed-%';

-- Layout 1 stored no state, so the events give it. The manager overwrites it when the monitor is next opened.
WITH history AS (
    SELECT monitor, id,
        max(number) FILTER (WHERE change = 'raised') AS raised,
        coalesce(max(number) FILTER (WHERE change = 'acknowledged'), 0)
            > coalesce(max(number) FILTER (WHERE change = 'unshelved'), 0) AS is_acknowledged,
        coalesce(max(number) FILTER (WHERE change = 'recurred'), 0)
            > coalesce(max(number) FILTER (WHERE change = 'subsided'), 0) AS has_recurred,
        coalesce(max(number) FILTER (WHERE change = 'unshelved'), 0)
            > max(number) FILTER (WHERE change = 'cleared') AS was_unshelved_clear,
        max(change = 'cleared' AND message = 'The plant is not running.') AS was_suppressed
    FROM events GROUP BY monitor, id
), model_changes AS (
    SELECT monitor, max(number) AS number FROM events WHERE change = 'replaced' GROUP BY monitor
), flags AS (
    -- A cleared alarm has ended once its model was replaced, or its cause was raised again under a new id.
    SELECT history.*, history.raised < max(
        coalesce(model_changes.number, 0),
        max(history.raised) OVER (PARTITION BY monitor, owner, kind, iif(kind = 'process', '', tag))
    ) AS is_superseded
    FROM history JOIN alarms USING (monitor, id) LEFT JOIN model_changes USING (monitor)
)
UPDATE alarms SET state = CASE
    WHEN cleared IS NULL AND shelved IS NOT NULL THEN 'shelved'
    WHEN cleared IS NULL THEN iif(is_acknowledged, 'acknowledged', 'unacknowledged')
    WHEN is_superseded OR was_suppressed OR owner = 'daemon' THEN 'normal'
    WHEN shelved IS NOT NULL THEN iif(has_recurred, 'shelved, recurred', 'shelved, clear')
    WHEN is_acknowledged OR was_unshelved_clear THEN 'normal'
    ELSE 'returned'
END
FROM flags WHERE alarms.monitor = flags.monitor AND alarms.id = flags.id;
UPDATE alarms SET shelved = NULL WHERE state = 'normal';
UPDATE alarms SET acknowledged = NULL WHERE state IN ('unacknowledged', 'returned');

DROP INDEX alarms_standing;
CREATE INDEX alarms_current ON alarms (monitor, raised) WHERE state != 'normal';
