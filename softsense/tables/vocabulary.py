"""Column names and keywords of historians and lab systems, in the form that `normalize_keyword` returns."""

import re
from functools import lru_cache

from softsense.tables.options import normalize_name


def _split_keywords(text: str) -> list[str]:
    return text.split()


# Each list is in order of preference.
TIME_NAMES = _split_keywords(
    "sampletime sampledate sampledatetime sampled sampledat sampledon sampleddate samplingtime samplingdate "
    "collected collectedat collectiondate collectiontime datesampled timesampled datecollected drawn taken "
    "time timestamp datetime dateandtime sourcetimestamp tstamp ts timestring iptrendtime eventtime "
    "timeutc utctime timestamputc datetimeutc utc localtime date day epoch epochms unixtime timestampms "
    "zeit zeitstempel zeitpunkt datum datumzeit uhrzeit fecha fechahora hora datahora horodatage heure tijd "
    "时间 時間 日期 日時"
)
AVAILABLE_NAMES = _split_keywords(
    "available availableat availabletime released releasedat releasedate reported reportedat reportdate "
    "reporttime reporteddate datereported approved approvedat authorised authorized completed completedat "
    "completeddate datecompleted resulttime resultdate entered enteredat enteredon analysed analyzed "
    "analysisdate analysistime resultavailable reviewed datereviewed finished"
)
MILLISECOND_NAMES = _split_keywords("millitm msec milliseconds")
TAG_NAMES = _split_keywords(
    "tag tagname varname tagpath path field analyte component parameter analysis test testname property "
    "target variable series metric signal sensor name item itemid pointname point channel tagid tagindex "
    "nodeid measurement"
)
LOCATION_NAMES = _split_keywords(
    "measurement samplepoint samplingpoint point location stream analysis device asset equipment"
)
VALUE_NAMES = _split_keywords(
    "value floatvalue intvalue stringvalue vvalue val varvalue valuey iptrendvalue tagvalue result "
    "resultvalue formattedentry reading wert messwert valor valeur"
)
UNIT_NAMES = _split_keywords("unit units uom eu engunit engunits engineeringunits unitofmeasure einheit")
DESCRIPTION_NAMES = _split_keywords("description descriptor desc beschreibung")
REPLICATE_NAMES = _split_keywords("replicate rep replicateno replicatenumber")
LAB_STATUS_NAMES = _split_keywords("status resultstatus samplestatus state")
LAB_QUALIFIER_NAMES = _split_keywords("qualifier resultqualifier resultletter flag sign")
COMMENT_NAMES = _split_keywords("comment comments note notes remark remarks annotation annotations")
LAB_METADATA_NAMES = COMMENT_NAMES + _split_keywords(
    "id sample sampleid sampleno samplenumber samplename labid no number name analyst operator technician "
    "user by shift method instrument lab batch batchid lot"
)
ROW_COUNTER_NAMES = _split_keywords("index row rowid rownumber unnamed0 observation")
SUMMARY_LABELS = _split_keywords(
    "total totals sum summe average avg mean min minimum max maximum count stddev std median"
)

# Texts that exporters write for an empty cell.
EMPTY_MARKERS = {
    "",
    "-",
    "--",
    "---",
    "na",
    "n/a",
    "nan",
    "null",
    "(null)",
    "none",
    "undefined",
    "<na>",
    "\\n",
}
# Any text in a numeric column is a bad value. These texts are bad values among digital states too.
_BAD_VALUE_PATTERN = re.compile(
    r"bad.*|.*timeout|nodata|nogooddata.*|nosample|noresult|intfshut|calcfailed|commfail.*|configure|scanoff|"
    r"ptcreated|notconnect.*|arcoffline|(over|under|inpout|outof)range|tagnotfound|nomorevalues|resizeto.*|"
    r"error|invalid.*|uncertain.*|questionable|suspect|doubtful|stale|inf|infinity"
)
_UNIT_PATTERN = re.compile(
    r"[-%‰]|[°º].{0,3}|deg ?[cfk]?|[kmµμ]?(g|l|m|pa|w|wh|v|a|j|s|hz|bar|mol|n)[23²³]?|(bar|psi|kpa) ?[ag]?|"
    r"[cfkth]|min|rpm|pp[mb][vw]?|(wt|vol|mol) ?%|% ?\w{1,4}|gpm|bpd|c(p|st)|mm ?(hg|h2o)|cm|ft|lb|"
    r"[a-zµμ]{1,5}[23²³]?/[a-z]{1,4}[23²³]?"
)


@lru_cache(maxsize=50_000)
def normalize_keyword(text: str) -> str:
    """Return the case-folded letters and digits of `text`, without any part in brackets.

    >>> normalize_keyword(" Sample_Time (UTC)"), normalize_keyword("I/O Timeout")
    ('sampletime', 'iotimeout')
    """
    return re.sub(r"\(.*?\)|\[.*?\]|[\W_]", "", normalize_name(text[:200]))


def is_bad_value_text(text: str) -> bool:
    """Whether `text` is an error status of a historian or spreadsheet, such as "I/O Timeout" or "#N/A"."""
    return text.startswith(("#", "[-")) or bool(_BAD_VALUE_PATTERN.fullmatch(normalize_keyword(text)))


def is_unit(text: str) -> bool:
    return bool(_UNIT_PATTERN.fullmatch(normalize_name(text).strip("[]()")))


def find_column(names: list[str], keywords: list[str], candidates: list[int] | None = None) -> int | None:
    """Return the first result of `find_columns`, or None."""
    return next(iter(find_columns(names, keywords, candidates)), None)


def find_columns(names: list[str], keywords: list[str], candidates: list[int] | None = None) -> list[int]:
    """Return the indices of the `names` that match `keywords`, in the order of `keywords`.

    If `candidates` is given, only those indices are searched.
    """
    ranks = {keyword: rank for rank, keyword in enumerate(keywords)}
    indices = range(len(names)) if candidates is None else candidates
    matches = [k for k in indices if normalize_keyword(names[k]) in ranks]
    return sorted(matches, key=lambda k: ranks[normalize_keyword(names[k])])
