"""The long-running process that polls sources, scores their readings, stores and delivers the results.

One writer thread (`writer`) runs the engines and changes the store. `service` starts the other threads.

- A row: `poller` calls `Source.poll`, and submits the result to the writer. There `ingest.watermark` closes
  steps into rows, `ingest.pipeline` calls `Monitor.step`, and `ingest.recorder` stores the results. After the
  commit the source is acknowledged, and `delivery` sends the rows from the store to each output.
- A lab result: it arrives with a poll, or in a user request from the web API or the `inbox`.
  `ingest.lab_results` stores it as pending, and `ingest.pipeline` passes it to `Monitor.step` with the first
  block of rows that reaches its `available` time.
- An alarm: the engine's `AlarmManager` emits an `Event` for each change of state, whether a row, a user's
  action or the `watchdog` caused it. `ingest.event_log` stores the events with the manager's states, and
  `delivery` sends the events to each output.
"""
