"""Generates the JSON files in dashboards/ beside this file: python deploy/grafana/build.py"""

import json
from pathlib import Path

DATASOURCE = {"type": "influxdb", "uid": "${source}"}
MONITOR_FILTER = '"monitor" =~ /^${monitor:regex}$/ AND $timeFilter'
# An unknown row has no value, so it shows as a gap. The interval must be at least one step, or every
# point would be isolated.
FROM_RESULTS = f'FROM "softsense" WHERE {MONITOR_FILTER} GROUP BY time($__interval) fill(null)'
FROM_LABS = (
    f'FROM "softsense_labs" WHERE "target" =~ /^${{target:regex}}$/ AND "withdrawn" = 0 AND {MONITOR_FILTER}'
)
GREY, BLUE, ORANGE, RED, PURPLE = "#8e8e8e", "#5794f2", "#ff9830", "#e02f44", "#a352cc"
STATE_COLORS = {
    "normal": GREY,
    "good": GREY,
    "off": BLUE,
    "uncertain": ORANGE,
    "abnormal": RED,
    "bad": RED,
    "unknown": PURPLE,
}
STATE_MAPPINGS = [
    {
        "type": "value",
        "options": {state: {"color": color, "text": state} for state, color in STATE_COLORS.items()},
    }
]


def build_query(influxql, alias="$col", result_format="time_series"):
    return {
        "datasource": DATASOURCE,
        "rawQuery": True,
        "query": influxql,
        "alias": alias,
        "resultFormat": result_format,
    }


def build_panel(panel_type, title, grid_position, queries, defaults=None, overrides=None, **extra_fields):
    """`grid_position` is (x, y, width, height). `overrides` maps a field's name to its properties."""
    styles = [
        {
            "matcher": {"id": "byName", "options": name},
            "properties": [{"id": key, "value": value} for key, value in style.items()],
        }
        for name, style in (overrides or {}).items()
    ]
    return {
        "type": panel_type,
        "title": title,
        "gridPos": dict(zip("xywh", grid_position, strict=True)),
        "datasource": DATASOURCE,
        "targets": [query | {"refId": ref_id} for ref_id, query in zip("ABCD", queries, strict=False)],
        "fieldConfig": {"defaults": defaults or {}, "overrides": styles},
        "interval": "$step",
        **extra_fields,
    }


def build_fixed_color(color):
    return {"mode": "fixed", "fixedColor": color}


def build_query_variable(name, influxql, **extra_fields):
    return {
        "name": name,
        "type": "query",
        "datasource": DATASOURCE,
        "query": influxql,
        "refresh": 2,
        "sort": 1,
        **extra_fields,
    }


def build_control_chart(title, column, grid_position):
    influxql = f'SELECT max("{column}") AS "value", min("{column}_limit") AS "limit" {FROM_RESULTS}'
    limit = {"color": build_fixed_color(RED), "custom.lineStyle": {"fill": "dash", "dash": [8, 8]}}
    return build_panel(
        "timeseries",
        title,
        grid_position,
        [build_query(influxql)],
        {"color": build_fixed_color(GREY)},
        {"limit": limit},
    )


def build_state_timeline(title, grid_position, influxql, alias="$col"):
    defaults = {"mappings": STATE_MAPPINGS, "color": build_fixed_color(GREY)}
    return build_panel(
        "state-timeline",
        title,
        grid_position,
        [build_query(influxql, alias)],
        defaults,
        options={"mergeValues": True},
    )


def build_event_table(grid_position, where):
    columns = '"monitor", "id", "kind", "change", "priority", "message"'
    influxql = f'SELECT {columns} FROM "softsense_events" WHERE {where} ORDER BY time DESC LIMIT 200'
    return build_panel("table", "Events", grid_position, [build_query(influxql, result_format="table")])


def build_dashboard(name, title, panels, variables=()):
    """Return `name` and the dashboard. With `variables` it shows one monitor, and marks its alarms."""
    periods = ["1s", "10s", "1m", "5m", "15m", "1h"]
    step_variable = {
        "name": "step",
        "label": "model's step",
        "type": "interval",
        "query": ",".join(periods),
        "current": {"text": "1m", "value": "1m"},
        "options": [{"text": period, "value": period, "selected": period == "1m"} for period in periods],
    }
    source_variable = {"name": "source", "type": "datasource", "query": "influxdb"}
    influxql = (
        """SELECT "message", "kind" FROM "softsense_events" WHERE $timeFilter AND "change" = 'raised'"""
    )
    alarm_annotation = {
        "name": "Alarms",
        "datasource": DATASOURCE,
        "enable": True,
        "iconColor": RED,
        "target": {
            "query": f'{influxql} AND "monitor" =~ /^${{monitor:regex}}$/',
            "rawQuery": True,
            "fromAnnotations": True,
            "textColumn": "message",
            "tagsColumn": "kind",
        },
    }
    return name, {
        "uid": f"softsense-{name}",
        "title": title,
        "tags": ["softsense"],
        "schemaVersion": 39,
        "time": {"from": "now-24h", "to": "now"},
        "refresh": "1m",
        "graphTooltip": 1,
        "links": [{"type": "dashboards", "tags": ["softsense"], "includeVars": True, "keepTime": True}],
        "templating": {"list": [source_variable, *variables, step_variable]},
        "annotations": {"list": [alarm_annotation] if variables else []},
        "panels": [panel | {"id": panel_id} for panel_id, panel in enumerate(panels, 1)],
    }


def build_fleet_dashboard():
    from_all_monitors = 'FROM "softsense" WHERE $timeFilter GROUP BY time($__interval), "monitor" fill(null)'
    select_rows = 'SELECT "status", "health", "alarm", "suspect" FROM "softsense" WHERE $timeFilter'
    link = {
        "title": "Charts",
        "url": "/d/softsense-process?var-monitor=${__value.text}&${__url_time_range}",
    }
    limit = {
        "custom": {"thresholdsStyle": {"mode": "dashed"}},
        "thresholds": {
            "mode": "absolute",
            "steps": [{"color": GREY, "value": None}, {"color": RED, "value": 1}],
        },
    }
    return build_dashboard(
        "fleet",
        "Fleet overview",
        [
            build_panel(
                "table",
                "Each monitor's newest row, and its age",
                (0, 0, 24, 7),
                [
                    build_query(
                        f'{select_rows} GROUP BY "monitor" ORDER BY time DESC LIMIT 1', result_format="table"
                    )
                ],
                overrides={
                    "Time": {"unit": "dateTimeFromNow"},
                    "monitor": {"links": [link]},
                    "status": {"mappings": STATE_MAPPINGS, "custom.cellOptions": {"type": "color-text"}},
                },
                options={"sortBy": [{"displayName": "health", "desc": True}]},
            ),
            build_state_timeline(
                "Status", (0, 7, 24, 7), f'SELECT last("status") {from_all_monitors}', "$tag_monitor"
            ),
            build_panel(
                "timeseries",
                "Health: the worst chart as a share of its limit",
                (0, 14, 24, 8),
                [build_query(f'SELECT max("health") {from_all_monitors}', "$tag_monitor")],
                limit,
            ),
            build_event_table((0, 22, 24, 8), "$timeFilter"),
        ],
    )


MONITOR_VARIABLE = build_query_variable("monitor", 'SHOW TAG VALUES FROM "softsense" WITH KEY = "monitor"')


def build_process_dashboard():
    from_contributions = f'FROM "softsense_contributions" WHERE {MONITOR_FILTER} GROUP BY'
    means = ", ".join(f'mean("{name}") AS "{name}"' for name in ("deviation", "observed", "expected"))
    return build_dashboard(
        "process",
        "T², SPE and contributions",
        [
            build_state_timeline(
                "Status",
                (0, 0, 24, 3),
                f'SELECT last("status") AS "status" {FROM_RESULTS}',
            ),
            build_control_chart("T²: how far the plant is from its usual range", "t2", (0, 3, 24, 7)),
            build_control_chart(
                "SPE: how far the tags are from agreeing with each other", "spe", (0, 10, 24, 7)
            ),
            build_panel(
                "timeseries",
                "On abnormal rows: each tag's distance from what the others imply, in standard deviations",
                (0, 17, 14, 8),
                [
                    build_query(
                        f'SELECT mean("deviation") {from_contributions} time($__interval), "tag" fill(none)',
                        "$tag_tag",
                    )
                ],
                {"custom": {"drawStyle": "points", "pointSize": 5}},
            ),
            build_panel(
                "table",
                "Tags behind the abnormal rows",
                (14, 17, 10, 8),
                [
                    build_query(
                        f'SELECT count("deviation") AS "rows", {means} {from_contributions} "tag"',
                        result_format="table",
                    )
                ],
                overrides={"Time": {"custom.hidden": True}},
                options={"sortBy": [{"displayName": "rows", "desc": True}]},
            ),
            build_event_table((0, 25, 24, 8), MONITOR_FILTER),
        ],
        [MONITOR_VARIABLE],
    )


def build_target_query(aggregate, suffix):
    """Select the column by a regex, which Grafana escapes. A target's name could end a quoted identifier."""
    return f"SELECT {aggregate}(/^${{target:regex}}_{suffix}$/) {FROM_RESULTS}"


def build_target_variable(suffix):
    return build_query_variable("target", 'SHOW FIELD KEYS FROM "softsense"', regex=f"/^(.*)_{suffix}$/")


def build_regression_dashboard():
    bound_style = {"color": build_fixed_color(GREY), "custom.lineWidth": 0}
    return build_dashboard(
        "quality",
        "Soft sensor against lab",
        [
            build_panel(
                "timeseries",
                "$target: prediction, 95% interval and lab results",
                (0, 0, 24, 12),
                [
                    *(
                        build_query(build_target_query("mean", suffix), suffix)
                        for suffix in ("pred", "low", "high")
                    ),
                    build_query(f'SELECT "value" AS "lab" {FROM_LABS}'),
                ],
                overrides={
                    "pred": {"color": build_fixed_color(BLUE), "custom.lineWidth": 2},
                    "low": bound_style,
                    "high": bound_style | {"custom.fillBelowTo": "low", "custom.fillOpacity": 25},
                    "lab": {
                        "color": build_fixed_color(ORANGE),
                        "custom.drawStyle": "points",
                        "custom.pointSize": 8,
                    },
                },
            ),
            build_state_timeline(
                "Quality of the prediction", (0, 12, 24, 3), build_target_query("last", "quality"), "quality"
            ),
            build_event_table((0, 15, 24, 8), MONITOR_FILTER),
        ],
        [MONITOR_VARIABLE, build_target_variable("pred")],
    )


def build_classification_dashboard():
    def build_class_timeline(title, grid_position, influxql):
        """A palette colours fields, not values, so the series is pivoted into a field for each class."""
        fields = {"rowField": "Time", "columnField": "class", "valueField": "class", "emptyValue": "null"}
        transformations = [
            {"id": "renameByRegex", "options": {"regex": "^.*class$", "renamePattern": "class"}},
            {"id": "groupingToMatrix", "options": fields},
            {"id": "filterFieldsByName", "options": {"exclude": {"names": [None]}}},  # rows with no class
        ]
        # A table, because the alias of a time series would name every pivoted field.
        queries = [build_query(influxql, result_format="table")]
        return build_panel(
            "state-timeline", title, grid_position, queries, class_colors, transformations=transformations
        )

    class_colors = {"color": {"mode": "palette-classic-by-name"}}  # a class has one colour in all panels
    probability_defaults = class_colors | {"unit": "percentunit", "min": 0, "max": 1}
    rename_to_class = {"id": "renameByRegex", "options": {"regex": "^.*_p_(.*)$", "renamePattern": "$1"}}
    return build_dashboard(
        "grade",
        "Class against lab",
        [
            build_class_timeline(
                "$target: the likeliest class", (0, 0, 24, 6), build_target_query("last", "class")
            ),
            build_class_timeline(
                "The lab's last result", (0, 6, 24, 6), f'SELECT "label" AS "class" {FROM_LABS}'
            ),
            build_panel(
                "timeseries",
                "Probability of each class",
                (0, 12, 24, 8),
                [build_query(build_target_query("mean", "p_.*"))],
                probability_defaults,
                transformations=[rename_to_class],
            ),
            build_state_timeline(
                "Quality of the prediction", (0, 20, 24, 3), build_target_query("last", "quality"), "quality"
            ),
            build_event_table((0, 23, 24, 8), MONITOR_FILTER),
        ],
        [MONITOR_VARIABLE, build_target_variable("class")],
    )


def build_dashboards():
    """Return the JSON text of each dashboard by file name."""
    named_dashboards = (
        build_fleet_dashboard(),
        build_process_dashboard(),
        build_regression_dashboard(),
        build_classification_dashboard(),
    )
    return {
        f"{name}.json": json.dumps(dashboard, indent=1, ensure_ascii=False) + "\n"
        for name, dashboard in named_dashboards
    }


if __name__ == "__main__":
    for file_name, content in build_dashboards().items():
        (Path(__file__).parent / "dashboards" / file_name).write_text(content, "utf-8")
