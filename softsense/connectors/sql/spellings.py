"""Matches requested names to the values of a narrow table's tag column, ignoring case."""

from collections.abc import Callable, Iterable
from itertools import batched
from typing import Any

import pandas as pd
import sqlalchemy as sa

from softsense.connectors.sql.client import QueryTimeoutError, SqlClient
from softsense.connectors.sql.drivers import CASE_SENSITIVE_DIALECTS
from softsense.tables.options import match_names

MAX_LISTED_NAMES = 500  # in one IN (...), within every database's limit
_PAGE_ROWS = 5000


class TagSpellings:
    """A case-sensitive database compares LOWER(tag), which uses no index, only until a name has a row."""

    def __init__(self, client: SqlClient, relation: sa.FromClause, column: sa.ColumnClause[Any]) -> None:
        self._client, self._relation, self._column = client, relation, column
        self._is_case_sensitive = self._uses_lower = client.dialect_name in CASE_SENSITIVE_DIALECTS
        self._spellings: dict[str, str] = {}  # the table's, of each name that has had a row

    def query_rows(self, query: sa.Select[Any], names: list[str]) -> pd.DataFrame:
        """Run `query` on the rows of `names`. If there are too many to list, it runs on all rows."""
        if len(names) > MAX_LISTED_NAMES:
            return self._client.run_query(query)
        condition = self._column.in_([self._spellings.get(name, name) for name in names])
        unseen = [sa.func.lower(name) for name in names if self._uses_lower and name not in self._spellings]
        if not unseen:
            return self._client.run_query(query.where(condition))
        try:
            return self._client.run_query(query.where(condition | sa.func.lower(self._column).in_(unseen)))
        except QueryTimeoutError:  # the search for one absent tag must not block all the others
            self._uses_lower = False
            return self._client.run_query(query.where(condition))

    def match_names(self, names: list[str], cells: Iterable[object]) -> list[str | None]:
        """Return the one of `names`, or None, for each of the distinct `cells`."""
        spellings = list(map(strip_padding, cells))
        if not self._is_case_sensitive:
            exact = {name: name for name in names}
            return list(map((match_names(names, set(spellings) - exact.keys()) | exact).get, spellings))
        unseen = [name for name in names if name not in self._spellings]
        matches = match_names(unseen, sorted(set(spellings) - set(self._spellings.values())))
        # FLOW matches Flow only if the table has no Flow, which may be another tag.
        respelled = [name for spelling, name in matches.items() if name != spelling]
        try:
            present = self._find_names(respelled, self._query_exact_names)
        except QueryTimeoutError:
            present = respelled
        self._spellings |= {name: name if name in present else spelling for spelling, name in matches.items()}
        return list(map({self._spellings.get(name): name for name in names}.get, spellings))

    def find_present_names(self, names: list[str], time_column: sa.ColumnClause[Any]) -> list[str]:
        """Return those of `names` that have a row. DISTINCT would read the whole history of each."""
        query = self._select_page().order_by(time_column.desc())

        def query_names(remaining_names: list[str]) -> Iterable[str | None]:
            return self.match_names(
                remaining_names, self.query_rows(query, remaining_names).iloc[:, 0].unique()
            )

        return self._find_names(names, query_names)

    def _query_exact_names(self, names: list[str]) -> Iterable[str]:
        table = self._client.run_query(self._select_page().where(self._column.in_(names)))
        return map(strip_padding, table.iloc[:, 0].unique())

    def _select_page(self) -> sa.Select[Any]:
        return sa.select(self._column).select_from(self._relation).limit(_PAGE_ROWS)

    @staticmethod
    def _find_names(names: list[str], query_names: Callable[[list[str]], Iterable[str | None]]) -> list[str]:
        """Return the `names` that `query_names` finds, repeating it until it finds no more."""
        present: list[str] = []
        for chunk in batched(names, MAX_LISTED_NAMES, strict=False):
            remaining_names = set(chunk)
            while remaining_names and (
                matched_names := remaining_names.intersection(query_names(sorted(remaining_names)))
            ):
                present += matched_names
                remaining_names -= matched_names
        return present


def strip_padding(name: object) -> str:
    """Remove the trailing spaces with which a CHAR column pads its values."""
    return str(name).rstrip()
