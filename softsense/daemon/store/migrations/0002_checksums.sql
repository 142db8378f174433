-- A compressed blob starts with a checksum. In layout 1 those four bytes held the uncompressed length.
UPDATE recent_blocks SET
    results = prepend_checksum(substr(results, 5)),
    inputs = prepend_checksum(substr(inputs, 5)),
    opinions = prepend_checksum(substr(opinions, 5));
UPDATE merged_blocks SET
    results = prepend_checksum(substr(results, 5)),
    inputs = prepend_checksum(substr(inputs, 5)),
    opinions = prepend_checksum(substr(opinions, 5));
UPDATE monitors SET position = prepend_checksum(substr(position, 5));
-- It describes a daemon that has stopped, and the next one writes its own.
DELETE FROM health;
