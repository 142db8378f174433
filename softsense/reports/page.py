"""Renders a report template to one file, with its styles, scripts and chart data inlined."""

from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from softsense.analysis.trends import Json
from softsense.assets import ASSETS_DIRECTORY, PLOTLY_PATH
from softsense.monitor.model import Model
from softsense.utils.atomic_write import write_atomically
from softsense.utils.durations import format_duration
from softsense.utils.formatting import format_number, format_timestamp

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
STYLE_PATHS = ASSETS_DIRECTORY / "base.css", TEMPLATE_DIRECTORY / "report.css"
SCRIPT_PATHS = PLOTLY_PATH, ASSETS_DIRECTORY / "charts.js", TEMPLATE_DIRECTORY / "report.js"


def write_page(
    path: Path, template_name: str, model: Model, origin: int, charts: Json, **context: object
) -> None:
    """Render a template with `model`, `charts` (the data for report.js) and `context` to `path`.

    `origin` is the timestamp of the first row. Data without timestamps number their samples from it.
    """
    grid = model.grid

    def format_row_time(timestamp: int) -> str:
        if grid.has_timestamps:
            return format_timestamp(timestamp)
        return f"sample {(timestamp - origin) // grid.period + 1:,}"

    def format_span(duration: int) -> str:
        return format_duration(duration) if grid.has_timestamps else f"{duration // grid.period:,} samples"

    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY), autoescape=True, undefined=StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        format_time=format_row_time,
        format_duration=format_span,
        format_number=_format_optional_number,
        format_count="{:,}".format,
        format_percent=_format_percent,
    )
    sample_scale = (
        None if grid.has_timestamps else {"origin": origin / 1e6, "period": grid.period / 1e6}
    )  # ms
    html = environment.get_template(template_name).render(
        model=model,
        written_at=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        styles=[Markup(style_path.read_text("utf-8")) for style_path in STYLE_PATHS],
        scripts=[Markup(script_path.read_text("utf-8")) for script_path in SCRIPT_PATHS],
        charts=charts | {"sample_scale": sample_scale},
        **context,
    )
    with write_atomically(path) as file:
        file.write(html.encode())


def _format_optional_number(value: float | None, resolution: float | None = None) -> str:
    return "–" if value is None else format_number(value, resolution)


def _format_percent(fraction: float, digits: int = 0) -> str:
    return f"{fraction:.{digits}%}"
