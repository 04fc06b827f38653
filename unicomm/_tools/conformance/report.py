"""The table of results, and the verdict on the backend."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Mapping

from ..terminal import console, table
from .job import Outcome, Verdict

_COLUMNS = {
    Verdict.PASSED: "passed",
    Verdict.LOCAL: "passed",
    Verdict.FAILED: "failed",
    Verdict.ABANDONED: "failed",
    Verdict.UNCONNECTED: "failed",
    Verdict.NOT_OFFERED: "not offered",
    Verdict.SKIPPED: "skipped",
}


def report(backend: str, ranks: int, results: Mapping[str, Mapping[str, Outcome]]) -> bool:
    """Prints results that are by framework and case. Returns whether the backend conforms."""
    out, headers = console(), [*dict.fromkeys(_COLUMNS.values())]
    rows = table(f"Conformance of {backend}, {ranks} ranks", ["framework", "cases"], headers)
    totals, verdicts = Counter[str](), set()
    for framework, outcomes in results.items():
        families: dict[str, Counter[str]] = {}
        for name, (verdict, detail) in outcomes.items():
            verdicts.add(verdict)
            column = _COLUMNS[verdict]
            for counts in (totals, families.setdefault(name.partition(".")[0], Counter())):
                counts[column] += 1
            if column != "passed":
                first, _, rest = detail.partition("\n")
                out.print(f"{column.upper()} {framework} {name}: {first}", soft_wrap=True)
                if rest:
                    out.print(textwrap.indent(rest, "    "), soft_wrap=True)
        for family, counts in families.items():
            rows.add_row(framework, family, *(str(counts[header] or "") for header in headers))
    out.print()
    out.print(rows)
    # A local op passes whatever the backend does.
    has_run = Verdict.PASSED in verdicts or verdicts == {Verdict.LOCAL}
    conforms = has_run and not totals["failed"]
    counted = ", ".join(f"{totals[header]} {header}" for header in headers)
    has_tried = has_run or verdicts & {Verdict.FAILED, Verdict.ABANDONED}
    idle = "" if has_tried else f"; {backend} ran none of the cases"
    out.print(f"{'PASS' if conforms else 'FAIL'}: {counted}{idle}")
    return conforms
