"""The operator's text for deviation alarms."""

from softsense.monitor.detection.base import FaultExplanation
from softsense.monitor.grid.tag_formatter import TagFormatter

ACCEPT_ADVICE = "If that is as it should be, run `softsense accept`."
MAX_QUOTED_TAGS = 3


def format_upset_message(explanation: FaultExplanation, formatter: TagFormatter) -> str:
    other_tags = explanation.tag_indices[1:MAX_QUOTED_TAGS]
    readings = [_format_reading(explanation, tag_index, formatter) for tag_index in other_tags]
    return f"Process upset: {'; '.join([_format_symptom(explanation, formatter), *readings])}."


def format_sensor_message(explanation: FaultExplanation, formatter: TagFormatter) -> str:
    symptom = _format_symptom(explanation, formatter)
    if explanation.confounded_tag_index is None:
        return f"{symptom}. No other tag is out of line: check the instrument, then its loop."
    other_name = formatter.names[explanation.confounded_tag_index]
    return f"{symptom}. It disagrees with {other_name}, and either may be wrong: check both."


def _format_symptom(explanation: FaultExplanation, formatter: TagFormatter) -> str:
    tag_index = explanation.tag_indices[0]
    name = formatter.names[tag_index]
    match explanation.symptom:
        case "deviation":
            return _format_reading(explanation, tag_index, formatter)
        case "high_bias":
            return f"{name} has been reading high"
        case "low_bias":
            return f"{name} has been reading low"
        case "dynamics":
            return f"{name} is not moving from step to step as it usually does"
        case "joint_excursion":
            value = formatter.format_value(tag_index, explanation.values[tag_index])
            return f"the tags have left their usual range together, most of all {name} at {value}"


def _format_reading(explanation: FaultExplanation, tag_index: int, formatter: TagFormatter) -> str:
    return formatter.format_reading(tag_index, explanation.values[tag_index], explanation.expected[tag_index])
