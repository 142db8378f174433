"""Turns one monitor's polls into stored results.

`runner` wraps each change in a transaction, and `pipeline` calls the other modules in order: `watermark`
closes steps into rows, `lab_results` stores new lab results, the engine scores the rows, `recorder` stores
the results, and `event_log` the events and alarm states. `gaps` and `backfill` handle late samples.
`factory` builds the pipeline from the store's `checkpoint` and snapshot.
"""
