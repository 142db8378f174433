"""The fields of models and snapshots that format 2 renamed, by the record that holds them."""

from softsense.utils.serialization import Renames

GRID: Renames = {"clocked": "has_timestamps", "holds": "max_hold", "steady": "max_hold_on_change"}
SENSOR_LIMITS: Renames = {
    "lowest": "min_values",
    "highest": "max_values",
    "jump": "max_step",
    "still": "flatline_rows",
    "still_at_stop": "saturated_flatline_rows",
    "absent": "missing_rows",
    "blind": "insufficient_data_rows",
}
REDUNDANT_TAG: Renames = {"leader": "reference_tag"}
RUNNING_CONDITION: Renames = {"test": "operator"}
OPERATING_STATE_RULES: Renames = {
    "running": ("running_conditions", RUNNING_CONDITION),
    "settle": "settling_time",
    "modes": "mode_values",
}
SUFFICIENT_STATISTICS: Renames = {
    "trails": "lagged_rows",
    "errors": "innovations",
    "usual": "statistic_means",
}
VAR_BLOCK: Renames = {"wander": "random_walk_covariance", "towards_own_past": "shrinks_to_autoregression"}
NOC_MODEL: Renames = {
    "picture": ("statistics", SUFFICIENT_STATISTICS),
    "value_allowance": "value_inflation",
    "error_allowance": "innovation_inflation",
    "groups": ("var_blocks", VAR_BLOCK),
    "components": "component_count",
    "least": "min_statistic_means",
    "limits": "limit_factors",
    "half_life": "half_life_rows",
}
MODE_MODEL: Renames = {
    "normal": ("detector", NOC_MODEL),
    "rows": "row_count",
    "detectable": "detectable_bias",
    "wandering": "random_walk_tags",
}
ALARM_DELAYS: Renames = {"on": "on_delay_rows", "quickest": "min_on_delay_rows", "off": "off_delay_rows"}
INPUT_TRANSFORM: Renames = {
    "tags": "tag_indices",
    "levels": "level_codes",
    "centre": "mean",
    "limit": "clip_limit",
    "mix": "projection",
}
SIGNATURE_BASELINE: Renames = {
    "inputs": ("input_transform", INPUT_TRANSFORM),
    "step_scale": "difference_scale",
    "step_whitening": "difference_whitening",
    "loud": "distance_limit",
}
DISCRIMINANT: Renames = {"means": "class_means", "ratios": "f_statistics"}
FAULT_LIBRARY: Renames = {
    "baseline": SIGNATURE_BASELINE,
    "centre": "signature_mean",
    "scale": "signature_scale",
    "tolerance": "noise_tolerance",
    "examples": "example_signatures",
    "features": "feature_indices",
    "rule": ("discriminant", DISCRIMINANT),
}
LAB_SCHEDULE: Renames = {"patience": "overdue_timeout"}
CLASSIFIER_SETTINGS: Renames = {
    "edges": "window_edges",
    "trust": "likelihood_weight",
    "persistence": "last_class_log_odds",
}
LAG_BUFFER: Renames = {
    "keep": "retained_rows",
    "stride": "bin_rows",
    "bins": "max_bins",
    "sums": "cumulative_sums",
    "first": "first_step",
    "filled": "row_count",
}
CLASSIFICATION_MODEL: Renames = {
    "schedule": LAB_SCHEDULE,
    "inputs": ("input_transform", INPUT_TRANSFORM),
    "method": ("settings", CLASSIFIER_SETTINGS),
    "moments": "class_moments",
    "history": ("lag_buffer", LAG_BUFFER),
    "last": "last_result",
    "waiting": "pending_results",
    "evidence": "validation_report",
}
FEATURE_MAP: Renames = {
    "edges": "window_edges",
    "linear": "linear_projection",
    "channels": "rbf_projection",
    "centres": "rbf_centers",
    "whitening": "rbf_whitening",
    "views": "rpls_filters",
    "memory": "window_importance",
}
KALMAN_PRIORS: Renames = {
    "variances": "initial_variances",
    "wander": "process_noise",
    "noise": "measurement_noise",
}
REGRESSION_PARAMETERS: Renames = {
    "schedule": LAB_SCHEDULE,
    "inputs": ("input_transform", INPUT_TRANSFORM),
    "basis": ("feature_map", FEATURE_MAP),
    "priors": KALMAN_PRIORS,
    "centre": "target_mean",
    "spread": "target_std",
    "disturbances": "disturbance_variances",
    "noise": "noise_variance",
    "usual_error": "validation_rmse",
    "stale": "error_std_by_age",
    "sensitivity": "tag_sensitivity",
    "positive": "is_nonnegative",
}
KALMAN_BANK: Renames = {"weights": "states", "covariance": "covariances", "misfit": "innovation_ratios"}
RECURSIVE_PLS_BANK: Renames = {"counts": "effective_counts", "lines": "coefficients"}
REGRESSION_EXAMPLE: Renames = {"time": "interval_time", "side": "censoring"}
ENSEMBLE: Renames = {
    "filters": ("kalman_bank", KALMAN_BANK),
    "regressions": ("rpls_bank", RECURSIVE_PLS_BANK),
    "errors": "error_scatter",
    "shares": "member_weights",
    "time": "last_sample_time",
    "count": "update_count",
    "variance": "error_variance",
    "held": ("quarantined_results", REGRESSION_EXAMPLE),
}
CONFORMAL_INTERVAL: Renames = {
    "scale": "error_scale",
    "factor": "coverage_factor",
    "decay": "mse_ratio",
    "stale": "stale_scale",
}
ONLINE_STATE: Renames = {"blend": ("ensemble", ENSEMBLE), "accuracy": ("interval", CONFORMAL_INTERVAL)}
REGRESSION_MODEL: Renames = {
    "recipe": "options",
    "design": ("parameters", REGRESSION_PARAMETERS),
    "history": ("lag_buffer", LAG_BUFFER),
    "knowledge": ("online_state", ONLINE_STATE),
    "known": "known_values",
    "waiting": "pending_results",
    "evidence": "validation_report",
}
TRAINING_OPTIONS: Renames = {"recipe": "regression"}
PROVENANCE: Renames = {
    "settings": ("options", TRAINING_OPTIONS),
    "steps": "step_count",
    "removed": "removals",
    "dropped": "dropped_tags",
    "budget": "false_alarms",
}
MODEL: Renames = {
    "grid": GRID,
    "habits": ("sensor_limits", SENSOR_LIMITS),
    "bystanders": ("redundant_tags", REDUNDANT_TAG),
    "phases": ("operating_state_rules", OPERATING_STATE_RULES),
    "modes": MODE_MODEL,
    "delays": ALARM_DELAYS,
    "catalogue": ("fault_library", FAULT_LIBRARY),
    "provenance": PROVENANCE,
}
OPERATING_STATE_TRACKER: Renames = {
    "holds": "condition_results",
    "mode": "mode_value",
    "settled": "settling_end_time",
    "unread": "unreadable_row_count",
}
SENSOR_VALIDATION_STATE: Renames = {
    "last": "last_rows",
    "still": "unchanged_row_counts",
    "low": "lower_limits",
    "high": "upper_limits",
}
ACTIVE_SENSOR_FAULT: Renames = {"tags": "tag_indices", "topic": "alarm_key", "well": "recovered_row_count"}
SENSOR_FAULT_STATE: Renames = {
    "down": "invalid_row_counts",
    "blind": "insufficient_data_row_count",
    "failures": ("active_faults", ACTIVE_SENSOR_FAULT),
    "bursts": "spike_bursts",
}
CHART_STATE: Renames = {"past": "lag_buffer", "past_doubt": "lag_buffer_std", "smooth": "ewma"}
BUFFERED_BLOCK: Renames = {
    "filled": "imputed_values",
    "doubt": "reconstruction_std",
    "trails": "lagged_rows",
    "errors": "innovations",
    "signals": "statistics",
    "health": "anomaly_score",
}
ADAPTATION_STATE: Renames = {
    "picture": ("statistics", SUFFICIENT_STATISTICS),
    "lessons": ("buffer", BUFFERED_BLOCK),
    "rows": "buffered_row_count",
    "earlier_health": "previous_scores",
    "fresh": ("pending_statistics", SUFFICIENT_STATISTICS),
    "strange": ("rejected_statistics", SUFFICIENT_STATISTICS),
    "refused": "rejected_row_count",
}
DRIFT_STATE: Renames = {"approved": "accepted_reference", "trail": "refit_history", "drifted": "is_drifted"}
MSPC_STATE: Renames = {
    "memory": ("charts", CHART_STATE),
    "learning": ("adaptation", ADAPTATION_STATE),
    "twin": ("drift", DRIFT_STATE),
    "stranded": "is_adaptation_suspended",
}
ACTIVE_DEVIATION: Renames = {
    "tag": "tag_index",
    "sensor": "is_sensor_fault",
    "age": "age_rows",
    "calm": "off_delay_counter",
    "unseen": "missing_off_delay_counter",
    "level": "peak_score",
    "leaps": "escalated_row_count",
}
DEVIATION_STATE: Renames = {
    "episodes": ("active_deviations", ACTIVE_DEVIATION),
    "count": "on_delay_counter",
    "votes": "counter_by_tag",
}
BASELINE_CHECKPOINT: Renames = {
    "mode": "mode_index",
    "detector": MSPC_STATE,
    "low": "range_low",
    "high": "range_high",
}
DETECTION_STATE: Renames = {
    "phases": ("operating_state_tracker", OPERATING_STATE_TRACKER),
    "checks": ("validation", SENSOR_VALIDATION_STATE),
    "failures": ("sensor_faults", SENSOR_FAULT_STATE),
    "detectors": MSPC_STATE,
    "deviations": DEVIATION_STATE,
    "bystanders": "redundant_tag_counters",
    "phase": "operating_state",
    "before": ("checkpoint", BASELINE_CHECKPOINT),
}
PERFORMANCE_MONITOR: Renames = {
    "kind": "model_label",
    "waited": "time_since_result",
    "overdue": "is_overdue",
    "decayed": "is_degraded",
}
LAB_RESULT_ENTRY: Renames = {"time": "sample_time", "example": REGRESSION_EXAMPLE, "spreads": "error_stds"}
WEIGHT_SNAPSHOT: Renames = {"since": "effective_time", "time": "last_sample_time", "weights": "coefficients"}
LAB_RESULT_LOG: Renames = {
    "known": "contents",
    "forgotten": "eviction_time",
    "now": ("current", ONLINE_STATE),
    "base": ("checkpoint", ONLINE_STATE),
    "middle": ("next_checkpoint", ONLINE_STATE),
    "entries": LAB_RESULT_ENTRY,
    "outlooks": ("snapshots", WEIGHT_SNAPSHOT),
    "negative": "has_negative_result",
}
REGRESSOR_STATE: Renames = {
    "history": ("lag_buffer", LAG_BUFFER),
    "oversight": ("performance", PERFORMANCE_MONITOR),
    "waiting": "pending_results",
    "began": "start_time",
    "ledger": ("result_log", LAB_RESULT_LOG),
}
CLASS_EXAMPLE: Renames = {"time": "sample_time", "code": "class_index", "number": "update_index"}
CLASSIFIER_STATE: Renames = {
    "history": ("lag_buffer", LAG_BUFFER),
    "oversight": ("performance", PERFORMANCE_MONITOR),
    "waiting": "pending_results",
    "began": "start_time",
    "moments": "class_moments",
    "rule": ("discriminant", DISCRIMINANT),
    "error": "initial_error_rate",
    "fitted": "last_fit_time",
    "unfitted": "unfitted_weight",
    "last": "last_sample",
    "lessons": ("examples", CLASS_EXAMPLE),
    "learned": "update_count",
}
SPECIFICATION_STATE: Renames = {"active": "is_active", "count": "delay_counter"}
TARGET_STATE: Renames = {
    "predictor": ("regressor", REGRESSOR_STATE),
    "grading": ("classifier", CLASSIFIER_STATE),
    "specification": SPECIFICATION_STATE,
}
FAULT_CLASSIFIER_STATE: Renames = {"recent": "ring_buffer", "end": "next_step"}
CONDITION_EVENT: Renames = {"topic": "alarm_key", "knock_on": "is_consequential"}
LABELED_ALARM: Renames = {
    "alarm": ("activation", CONDITION_EVENT),
    "told": "reported_label",
    "thought": "pending_label",
    "end": "clear_time",
}
FAULT_LABELER_STATE: Renames = {
    "recogniser": ("classifier", FAULT_CLASSIFIER_STATE),
    "cases": ("labeled_alarms", LABELED_ALARM),
}
ALARM_MANAGER: Renames = {"off": "is_plant_off"}
SAMPLE_BLOCK: Renames = {"time": "timestamps", "empty": "empty_mask"}
ALIGNER: Renames = {
    "grid": GRID,
    "holds": "max_hold",
    "steady": "max_hold_on_change",
    "seen": "last_timestamps",
    "value": "last_values",
    "expiry": "expiry_timestamps",
    "next": "next_step",
    "waiting": ("pending_blocks", SAMPLE_BLOCK),
}
MONITOR_STATE: Renames = {
    "watch": ("detection", DETECTION_STATE),
    "targets": {"*": TARGET_STATE},
    "naming": ("fault_labeler", FAULT_LABELER_STATE),
    "board": ("alarm_manager", ALARM_MANAGER),
    "labs": "pending_labs",
    "aligner": ALIGNER,
    "model": "model_version",
}
